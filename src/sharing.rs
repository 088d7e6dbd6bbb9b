//! Sharing a block with another process.
//!
//! # How it works
//!
//! Exporting a block gives it a random token, and starts a server for its heap on a Unix socket. The [`ShareHandle`] is
//! the socket's name and the token. No descriptor is opened until somebody imports.
//!
//! ```text
//! importer                                  exporter's server
//! Open(token)          ───────────────────► registers the block: a *lease*
//! reserves addresses   ◄─────────────────── the block's place in its chunks
//! Fetch(lease, first)  ───────────────────► exports a batch of chunks, and closes the descriptors once sent
//! maps and closes them ◄─────────────────── descriptors
//!        ...
//! waits for the device, unmaps
//! Close(lease)         ───────────────────► withdraws the registration
//! ```
//!
//! An importing heap has one connection to each exporting heap, however many blocks it imports. The kernel closes it
//! when the importer dies, which ends its leases. If the exporter dies, the importer's mappings keep the memory.
//!
//! | Module | Job |
//! |---|---|
//! | [`handle`] | the bytes of a handle |
//! | [`protocol`] | the messages |
//! | [`socket`] | sending them, with descriptors, deadlines and a check of the peer's user |
//! | [`process`] | keeping all that safe across `fork` and `exit` |
//! | [`server`] | the exporter's threads |
//! | [`connection`] | the importer's end of a socket, and its leases |
//! | [`importer`] | the importer's mappings |
//!
//! # What must stay true
//!
//! - A lease ends only after the importer's work on the block has finished, or can no longer run.
//! - The server's threads take the heap's lock only briefly, and never call a listener, which might need Python's lock.
//! - Every wait for another process has a deadline, or blocks only a thread of ours that serves that process alone.

mod connection;
mod error;
mod handle;
#[allow(unsafe_code, reason = "it maps and unmaps")]
mod importer;
#[allow(unsafe_code, reason = "it has handlers for fork and exit")]
mod process;
mod protocol;
#[allow(unsafe_code, reason = "it exports chunks")]
mod server;
mod socket;

use std::fmt;
use std::sync::Arc;

use vmheap_planner::BlockId;

pub use self::error::SharingError;
pub use self::handle::ShareHandle;
pub(crate) use self::handle::Token;
use self::importer::Import;
pub(crate) use self::importer::Importer;
pub(crate) use self::server::Exporter;
use crate::block::{Block, Movable};
use crate::driver::share::Share;
use crate::engine::{Engine, State, raw, registrations};
use crate::error::Result;
use crate::heap::Heap;
use crate::raw::Raw;

/// The imports of one export. Each call of [`Heap::import`] counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportCounts {
    /// Those that other processes hold now.
    pub open: u64,
    /// Those, in all, whose process ended without letting go.
    pub abandoned: u64,
}

/// The driver's calls for exporting, if the heap may export at all.
pub(crate) fn exporting_driver(engine: &Engine) -> Result<&dyn Share> {
    match engine.driver.share() {
        None => Err(SharingError::NotExportable("a simulated heap has no memory").into()),
        Some(_) if !engine.config.exportable => {
            Err(SharingError::NotExportable("FLAGS_vmm_exportable is off").into())
        }
        Some(share) => Ok(share),
    }
}

/// Exports the block that `find` gives. It is asked each time that the lock is taken, since any thread can free a raw
/// block.
fn export(engine: &Arc<Engine>, find: impl Fn(&State) -> Result<BlockId>) -> Result<ShareHandle> {
    engine.inspect(&find)??;
    let share = exporting_driver(engine)?;
    let (device, socket, fresh) = (share.uuid()?, engine.exporter.start(engine)?, Token::random()?);
    let token = engine.run(|state| Ok(registrations::export(state, find(state)?, fresh, share)?))?;
    // PyTorch orders the importer's work itself, with an event, and does not expect the host to wait.
    if !engine.config.pytorch_semantics
        && let Err(error) = registrations::wait_for_uses(engine, &find)
    {
        if token == fresh {
            let _ = withdraw_export(engine, find);
        }
        return Err(error);
    }
    Ok(ShareHandle::new(device, &socket, token))
}

fn withdraw_export(engine: &Engine, find: impl Fn(&State) -> Result<BlockId>) -> Result<()> {
    engine.edit(|state| find(state).map(|block| registrations::withdraw_export(state, block)))?
}

/// Sharing with other processes.
impl Block {
    /// Lets processes of the same user that are given the handle [import](Heap::import) the block, until it is dropped or
    /// the export is [withdrawn](Self::withdraw_export). Exporting it again meanwhile gives an equal handle.
    ///
    /// It first waits for the work on the block's own stream and on those declared on it, unless the heap has
    /// [PyTorch's semantics](crate::Config::pytorch_semantics). Ordering later work is up to the two programs.
    ///
    /// Each import [registers](crate::Registration) the block. So it may be dropped while another process still uses it:
    /// its memory is reused once that process has let go, or has died.
    ///
    /// ```
    /// use vmheap::{Config, Heap, ShareHandle};
    ///
    /// let sender = Heap::host(Config::default())?;
    /// let mut block = sender.alloc(1000)?;
    /// block.write(0, b"weights")?;
    /// let bytes = block.export()?.to_bytes();
    ///
    /// // In another process, which has been sent `bytes`:
    /// let receiver = Heap::host(Config::default())?;
    /// let imported = receiver.import(&ShareHandle::from_bytes(&bytes)?)?;
    /// // SAFETY: it is host memory, which nobody is writing.
    /// assert_eq!(unsafe { std::slice::from_raw_parts(imported.as_ptr(), 7) }, b"weights");
    /// # Ok::<(), vmheap::Error>(())
    /// ```
    pub fn export(&self) -> Result<ShareHandle> {
        export(&self.heap.engine()?, |_| self.id_if_not_empty())
    }

    /// Makes the block's handle useless for good, if it has one. Imports that have been made stay valid.
    pub fn withdraw_export(&self) -> Result<()> {
        let Some(block) = self.id() else { return Ok(()) };
        withdraw_export(&*self.heap.engine()?, |_| Ok(block))
    }

    /// What has become of the imports of the block's present export. `None` if it is not exported.
    pub fn import_counts(&self) -> Result<Option<ImportCounts>> {
        self.heap.engine()?.inspect(|state| registrations::import_counts(state, self.id()?))
    }
}

/// Sharing with other processes.
impl Movable {
    /// See [`Block::export`]. The block does not move while it is exported or imported.
    pub fn export(&self) -> Result<ShareHandle> {
        // Under PyTorch's semantics only this waits for a copy that is under way, and keeps another from beginning.
        let _still = self.register()?;
        self.0.export()
    }

    /// See [`Block::withdraw_export`].
    pub fn withdraw_export(&self) -> Result<()> {
        self.0.withdraw_export()
    }

    /// See [`Block::import_counts`].
    pub fn import_counts(&self) -> Result<Option<ImportCounts>> {
        self.0.import_counts()
    }
}

/// Sharing with other processes.
impl Raw<'_> {
    /// See [`Block::export`].
    pub fn export(self) -> Result<ShareHandle> {
        export(self.engine, |state| raw::find(state, self.address))
    }

    /// See [`Block::withdraw_export`].
    pub fn withdraw_export(self) -> Result<()> {
        withdraw_export(self.engine, |state| raw::find(state, self.address))
    }

    /// See [`Block::import_counts`].
    pub fn import_counts(self) -> Result<Option<ImportCounts>> {
        self.engine
            .inspect(|state| Ok(registrations::import_counts(state, raw::find(state, self.address)?)))?
    }
}

/// Sharing with other processes.
impl Heap {
    /// Maps a block that another process has [exported](Block::export), for this heap's device.
    ///
    /// The block is on that device, or on one to which it has peer access. It takes none of this heap's capacity, and is
    /// not in its statistics. The exporter must be alive, and answer within [`share_timeout`](crate::Config::share_timeout).
    pub fn import(&self, handle: &ShareHandle) -> Result<Imported> {
        let engine = &self.engine;
        engine.run(|_| Ok(()))?;
        engine.importer.finish_closing(engine);
        Ok(Imported { import: Some(engine.importer.open(handle, &engine.config)?), engine: engine.clone() })
    }
}

/// Another process's block, mapped into this one. From [`Heap::import`].
///
/// It stays valid until it is dropped, whatever becomes of the block or of the exporter. Dropping it waits for all work on
/// the heap's device, unmaps it and tells the exporter. During a capture that is put off until the capture's end, or the
/// heap's next import or trim. Keep it for as long as a graph that uses it can be launched.
#[must_use = "the memory is mapped only while it lives"]
pub struct Imported {
    engine: Arc<Engine>,
    /// `None` only once it is being dropped.
    import: Option<Import>,
}

impl Imported {
    /// Its first byte's address in this process.
    pub fn address(&self) -> u64 {
        self.import.as_ref().map_or(0, Import::address)
    }

    /// That address as a pointer. The host may follow it only if the heap is a host heap.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address() as usize)
    }

    /// The size that the block was allocated with.
    pub fn size(&self) -> u64 {
        self.import.as_ref().map_or(0, Import::size)
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if let Some(import) = self.import.take() {
            self.engine.importer.close(import, &self.engine);
        }
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Imported({} bytes at {:#x})", self.size(), self.address())
    }
}
