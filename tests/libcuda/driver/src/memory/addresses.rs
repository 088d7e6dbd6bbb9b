//! Device addresses: one large range of the host's address space, handed out from the bottom.

use std::ops::Range;
use std::os::fd::AsRawFd;

use rangemap::RangeSet;

use super::stores::Stores;

const LARGEST: u64 = 64 << 40;
const SMALLEST: u64 = 1 << 30;
const HIDDEN: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

pub fn host_page() -> u64 {
    // SAFETY: no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

#[derive(Default)]
pub struct Addresses {
    /// Empty until first needed.
    whole: Range<u64>,
    free: RangeSet<u64>,
}

impl Addresses {
    fn claim(&mut self) {
        let mut len = LARGEST;
        while self.whole.is_empty() && len >= SMALLEST {
            // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
            let start =
                unsafe { libc::mmap(std::ptr::null_mut(), len as usize, libc::PROT_NONE, HIDDEN, -1, 0) };
            if start != libc::MAP_FAILED {
                self.whole = start as u64..start as u64 + len;
                self.free.insert(self.whole.clone());
            }
            len /= 2;
        }
    }

    pub fn contains(&self, address: u64) -> bool {
        self.whole.contains(&address)
    }

    /// The lowest range that fits, so that reservations are adjacent and freed addresses return at once.
    pub fn take(&mut self, len: u64, alignment: u64) -> Option<u64> {
        self.claim();
        let fit = |gap: &Range<u64>| {
            let start = gap.start.checked_next_multiple_of(alignment)?;
            (start.checked_add(len)? <= gap.end).then_some(start)
        };
        let start = self.free.iter().find_map(fit)?;
        self.free.remove(start..start + len);
        Some(start)
    }

    pub fn give_back(&mut self, range: Range<u64>) {
        self.free.insert(range);
    }

    /// Lets the host reach physical memory at these addresses.
    pub fn show(&self, range: Range<u64>, stores: &Stores, physical: u64) {
        let (store, offset) = stores.locate(physical);
        self.replace(
            range,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            store.file().as_raw_fd(),
            offset,
        );
    }

    pub fn hide(&self, range: Range<u64>) {
        self.replace(range, libc::PROT_NONE, HIDDEN, -1, 0);
    }

    fn replace(&self, range: Range<u64>, protection: i32, flags: i32, fd: i32, offset: u64) {
        assert!(self.whole.start <= range.start && range.end <= self.whole.end);
        let (start, len) = (range.start as *mut _, (range.end - range.start) as usize);
        // SAFETY: the range lies in our own mapping, to which no Rust reference exists.
        let mapped =
            unsafe { libc::mmap(start, len, protection, flags | libc::MAP_FIXED, fd, offset as i64) };
        assert!(
            mapped != libc::MAP_FAILED,
            "mmap: {} (is vm.max_map_count reached?)",
            std::io::Error::last_os_error()
        );
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        if !self.whole.is_empty() {
            // SAFETY: this is the mapping that `claim` made.
            unsafe { libc::munmap(self.whole.start as *mut _, (self.whole.end - self.whole.start) as usize) };
        }
    }
}
