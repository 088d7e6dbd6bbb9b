//! Creates chunks with as many of the optional properties as work on this system.
//!
//! A device's attributes are not to be trusted. WSL 2, for one, says that it allows the RDMA flag and then refuses access
//! to a chunk that has it. So a property is used only once a trial chunk has worked with it. The heap must never fail
//! for the sake of a property that the program may not need.

use std::sync::OnceLock;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::api::Api;
use super::chunks::ChunkKind;
use crate::driver::Handle;
use crate::error::DriverError;

/// The codes with which `cuMemCreate` may refuse a handle type: invalid value, operating system, not permitted, and
/// not supported.
const REFUSALS: [i32; 4] = [1, 304, 800, 801];

/// The context must be current for every call that takes the `Api`.
pub(super) struct ChunkFactory {
    /// What the settings ask for and the device's attributes allow.
    wanted: ChunkKind,
    granularity: u64,
    /// Unset until a trial has shown what works.
    working: OnceLock<ChunkKind>,
    /// The chunks that were wanted exportable, and are not.
    unexportable: Mutex<HashSet<Handle>>,
}

impl ChunkFactory {
    pub(super) fn new(api: &Api, wanted: ChunkKind) -> Result<Self, DriverError> {
        let (wanted, granularity) = match wanted.granularity(api) {
            Err(error) if wanted.exportable && REFUSALS.contains(&error.code()) => {
                let wanted = ChunkKind { exportable: false, ..wanted };
                (wanted, wanted.granularity(api)?)
            }
            granularity => (wanted, granularity?),
        };
        let working = if wanted == wanted.plain() { OnceLock::from(wanted) } else { OnceLock::new() };
        let factory = Self { wanted, granularity, working, unexportable: Mutex::default() };
        // The trial needs some memory and addresses, so it is best made before the heap takes them.
        factory.kind(api);
        Ok(factory)
    }

    pub(super) fn granularity(&self) -> u64 {
        self.granularity
    }

    /// What to create chunks as. If the trials show nothing, as on a full device, this chunk is a plain one and the
    /// next tries again.
    fn kind(&self, api: &Api) -> ChunkKind {
        if let Some(&kind) = self.working.get() {
            return kind;
        }
        for (rdma, exportable) in [(true, true), (true, false), (false, true), (false, false)] {
            if (rdma && !self.wanted.rdma) || (exportable && !self.wanted.exportable) {
                continue;
            }
            let kind = ChunkKind { rdma, exportable, ..self.wanted };
            match kind.try_out(api, self.granularity) {
                Ok(()) => return *self.working.get_or_init(|| self.warn_of_losses(kind)),
                Err(error) if error.is_out_of_memory() => break,
                Err(_) => {}
            }
        }
        self.wanted.plain()
    }

    fn warn_of_losses(&self, kind: ChunkKind) -> ChunkKind {
        if kind.rdma != self.wanted.rdma {
            tracing::warn!(
                "the GPUDirect RDMA flag does not work on this GPU, so network cards may be unable to reach the heap's memory"
            );
        }
        if kind.exportable != self.wanted.exportable {
            tracing::warn!(
                "exportable chunks do not work on this GPU, so other processes cannot import its blocks"
            );
        }
        kind
    }

    pub(super) fn create(&self, api: &Api, size: u64) -> Result<Handle, DriverError> {
        let kind = self.kind(api);
        let (chunk, is_exportable) = match kind.create(api, size) {
            Err(error) if kind.exportable && REFUSALS.contains(&error.code()) => {
                (ChunkKind { exportable: false, ..kind }.create(api, size)?, false)
            }
            created => (created?, kind.exportable),
        };
        // A new chunk may have the handle of one that was released, so each creation corrects the set.
        if is_exportable {
            self.unexportable.lock().remove(&chunk);
        } else if self.may_be_exportable() {
            self.unexportable.lock().insert(chunk);
        }
        Ok(chunk)
    }

    fn may_be_exportable(&self) -> bool {
        self.working.get().unwrap_or(&self.wanted).exportable
    }

    pub(super) fn are_exportable(&self, chunks: &[Handle]) -> bool {
        let unexportable = self.unexportable.lock();
        self.may_be_exportable() && !chunks.iter().any(|chunk| unexportable.contains(chunk))
    }
}
