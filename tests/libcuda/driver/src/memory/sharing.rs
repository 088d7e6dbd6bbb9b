//! Exporting a handle as a file descriptor, and importing it in the same process.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use super::Memory;
use super::vmm::POSIX_FD;
use crate::abi::Handle;
use crate::status::{Result, refuse, require, violation};

/// The program gets the reading end of a pipe, so that the writing end tells when it has closed every copy.
pub struct Export {
    handle: Handle,
    writer: File,
}

impl Export {
    fn is_closed(&self) -> bool {
        let mut poll = libc::pollfd { fd: self.writer.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`.
        unsafe { libc::poll(&mut poll, 1, 0) == 1 }
    }
}

impl Memory {
    pub fn export(&mut self, handle: Handle, kind: u32, flags: u64) -> Result<i32> {
        require!(flags == 0, "flags must be 0");
        let physical = self.referenced(handle)?;
        require!(
            kind == POSIX_FD && physical.prop.handle_types == kind,
            "handle type {kind} was not requested at creation"
        );
        let Ok((reader, writer)) = std::io::pipe() else { refuse!(OUT_OF_MEMORY) };
        physical.holders += 1;
        self.exports.push(Export { handle, writer: OwnedFd::from(writer).into() });
        Ok(reader.into_raw_fd())
    }

    pub fn import(&mut self, fd: usize, kind: u32) -> Result<Handle> {
        if kind != POSIX_FD {
            refuse!(NOT_SUPPORTED);
        }
        let pipe = std::fs::metadata(format!("/proc/self/fd/{fd}")).map(|file| (file.dev(), file.ino())).ok();
        let is_source = |export: &&Export| {
            export.writer.metadata().is_ok_and(|file| Some((file.dev(), file.ino())) == pipe)
        };
        let Some(&Export { handle, .. }) = self.exports.iter().find(is_source) else {
            violation!(INVALID_VALUE, "descriptor {fd} was not exported by this process");
        };
        self.handles[handle].references += 1;
        Ok(handle)
    }

    pub fn release_closed_exports(&mut self) {
        for export in self.exports.extract_if(.., |export| export.is_closed()).collect::<Vec<_>>() {
            self.handles[export.handle].holders -= 1;
            self.destroy_if_unused(export.handle);
        }
    }
}
