//! A server whose sessions' caches are movable, so that it can defragment a little between requests.
//! It needs no GPU.
//!
//!     cargo run --example server

use std::time::Duration;

use vmheap::{Budget, Config, Heap, Movable, Result};

const MIB: u64 = 1 << 20;
const MOST_COPIED: u64 = 32 * MIB;
const LONG_PROMPT: u64 = 200 * MIB;

struct Session {
    id: u8,
    cache: Movable,
}

impl Session {
    fn open(heap: &Heap, id: u8) -> Result<Self> {
        let mut cache = heap.alloc_movable(3 * MIB / 2)?;
        cache.write(0, &[id])?;
        Ok(Self { id, cache })
    }

    fn serve(&self, heap: &Heap) -> Result<()> {
        // The address holds while the pin does. A GPU server would queue its kernels here.
        let pinned = self.cache.pin(heap.default_stream())?;
        // SAFETY: a host heap's memory is the host's, and nothing is writing it.
        assert_eq!(unsafe { pinned.as_ptr().read() }, self.id, "a cache keeps its contents when it moves");
        Ok(())
    }
}

fn main() -> Result<()> {
    let heap = Heap::host(Config::default().with_capacity(384 * MIB))?;
    let mut sessions = (0..=255).map(|id| Session::open(&heap, id)).collect::<Result<Vec<_>>>()?;
    // Two sessions in three end. What they leave is scattered, much of it in chunks that are still in use.
    sessions.retain(|session| session.id % 3 == 0);
    let at_once = heap.plan(&[LONG_PROMPT])?.work.copied_bytes;
    println!("A long prompt now would stall while {} MiB were copied.", at_once / MIB);
    assert!(at_once > MOST_COPIED);

    let budget = Budget::default().copied_bytes(MOST_COPIED).modelled_time(Duration::from_millis(5));
    for session in &sessions {
        session.serve(&heap)?;
        if !heap.try_alloc_batch(&[LONG_PROMPT]) {
            let report = heap.compact_within(budget)?;
            println!("Between requests, compacted {report}");
            assert!(report.work.copied_bytes <= MOST_COPIED);
        }
    }

    let before = heap.work();
    let _prompt = heap.alloc(LONG_PROMPT)?;
    assert_eq!(heap.work().since(&before).copied_bytes, 0);
    println!("When the long prompt comes, nothing needs copying.");
    sessions.iter().try_for_each(|session| session.serve(&heap))
}

#[test]
fn runs() -> Result<()> {
    main()
}
