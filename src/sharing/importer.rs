//! The importer's side: mapping other processes' blocks, and unmapping them once the device is done.
//!
//! Each import reserves the addresses of exactly the chunks that its block touches. Imports that touch the same chunks
//! share one mapping, as the small blocks of one chunk do. A mapping is known by the exporter's addresses of its chunks.
//! Those stand for the same memory for as long as any lease covers them, and every import of the mapping has such a lease.
//! That is why an import does not use part of a larger mapping: the rest could be given back, or come to mean other memory.
//!
//! # What must stay true
//!
//! - An [`Import`] that has been handed out is dropped only after the device has been idle.
//! - An import lets go of its mapping before its lease.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::connection::{Connection, Lease};
use super::handle::SocketId;
use super::protocol::Layout;
use super::{ShareHandle, SharingError};
use crate::config::Config;
use crate::driver::fork::Process;
use crate::driver::share::{ChunkFile, Share};
use crate::driver::{Address, Driver, retry};
use crate::engine::{Engine, registrations};
use crate::error::{DriverError, Error, Result};
use crate::registration::Chunks;

/// The exporter, and its address of the first chunk and their count.
type MappingKey = (SocketId, Address, u64);

/// What one heap has imported. None of its locks is held during a wait for another process or for the device.
pub(crate) struct Importer {
    driver: Arc<dyn Driver>,
    process: Process,
    connections: Mutex<HashMap<SocketId, Weak<Connection>>>,
    mappings: Mutex<HashMap<MappingKey, Weak<Mapping>>>,
    /// Imports that the program has dropped, and that the device may still be using.
    closing: Mutex<Vec<Import>>,
}

/// One import of one block. The fields are dropped in this order.
pub(super) struct Import {
    mapping: Arc<Mapping>,
    _lease: Lease,
    key: MappingKey,
    layout: Layout,
}

impl Import {
    pub(super) fn address(&self) -> Address {
        self.mapping.address + self.layout.offset
    }

    pub(super) fn size(&self) -> u64 {
        self.layout.size
    }
}

impl Importer {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Self {
        let (connections, mappings, closing) = Default::default();
        Self { driver, process: Process::current(), connections, mappings, closing }
    }

    fn share(&self) -> Result<&dyn Share, SharingError> {
        self.driver.share().ok_or(SharingError::Unreachable("a simulated heap cannot map memory"))
    }

    pub(super) fn open(&self, handle: &ShareHandle, config: &Config) -> Result<Import> {
        let share = self.share()?;
        let is_on_own_device = handle.device_uuid() == share.uuid()?;
        if !is_on_own_device {
            share.ensure_reachable(handle.device_uuid())?;
        }
        let (lease, layout) = Lease::open(self.connection_for(handle, config)?, handle.token())?;
        let key = (handle.socket().id, layout.chunks.address, layout.chunks.count);
        let known = self.mappings.lock().get(&key).and_then(Weak::upgrade);
        let mapping = match known {
            Some(mapping) => mapping,
            None => {
                let mut mapping = Mapping::reserve(self.driver.clone(), layout.chunks, is_on_own_device)?;
                mapping.fill(share, &lease, layout.chunks.chunk_size)?;
                self.add_mapping(key, mapping)?
            }
        };
        Ok(Import { mapping, _lease: lease, key, layout })
    }

    fn connection_for(&self, handle: &ShareHandle, config: &Config) -> Result<Arc<Connection>, SharingError> {
        let name = handle.socket();
        if let Some(connection) = self.connections.lock().get(&name.id).and_then(Weak::upgrade) {
            return Ok(connection);
        }
        // If two threads get here together there are two connections for a time, which does no harm.
        let connection = Arc::new(Connection::new(&name, config.share_dir.as_deref(), config.share_timeout)?);
        let mut connections = self.connections.lock();
        connections.retain(|_, other| other.strong_count() > 0);
        connections.insert(name.id, Arc::downgrade(&connection));
        Ok(connection)
    }

    /// Returns the mapping to use, which is another thread's if that was quicker.
    fn add_mapping(&self, key: MappingKey, mapping: Mapping) -> Result<Arc<Mapping>> {
        let mut mappings = self.mappings.lock();
        if let Some(other) = mappings.get(&key).and_then(Weak::upgrade) {
            return Ok(other);
        }
        // Under the lock, so that a peer that is being added misses no mapping.
        mapping.open_to_peers(self.share()?)?;
        let mapping = Arc::new(mapping);
        mappings.insert(key, Arc::downgrade(&mapping));
        Ok(mapping)
    }

    /// Lets a peer that has just been added to the driver use what has been imported so far.
    pub(crate) fn open_to_peers(&self) -> Result<()> {
        for mapping in self.mappings.lock().values().filter_map(Weak::upgrade) {
            mapping.open_to_peers(self.share()?)?;
        }
        Ok(())
    }

    pub(super) fn close(&self, import: Import, engine: &Engine) {
        if self.process.is_current() {
            self.closing.lock().push(import);
            self.finish_closing(engine);
        } else {
            // The mapping and the lease are the parent's.
            std::mem::forget(import);
        }
    }

    /// Waits for the device, and lets go of the imports that have been dropped. If it cannot wait now, they are kept.
    pub(crate) fn finish_closing(&self, engine: &Engine) {
        if !self.process.is_current() {
            return;
        }
        let closing = std::mem::take(&mut *self.closing.lock());
        if closing.is_empty() {
            return;
        }
        let is_unused = match registrations::wait_for_device(engine) {
            Ok(()) => true,
            Err(Error::ContextLost(_) | Error::Poisoned) => self.wait_without_heap(),
            Err(_) => false,
        };
        if !is_unused {
            return self.closing.lock().extend(closing);
        }
        for import in closing {
            let key = import.key;
            drop(import);
            let mut mappings = self.mappings.lock();
            if mappings.get(&key).is_some_and(|mapping| mapping.strong_count() == 0) {
                mappings.remove(&key);
            }
        }
    }

    /// Waits for the device when the heap is out of service. Returns whether its work has finished, or can never run.
    fn wait_without_heap(&self) -> bool {
        retry(|| self.driver.synchronize()).map_or_else(|error| error.is_context_lost(), |()| true)
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        let closing = std::mem::take(self.closing.get_mut());
        let may_unmap = closing.is_empty() || (self.process.is_current() && self.wait_without_heap());
        if !may_unmap {
            std::mem::forget(closing);
        }
    }
}

/// Addresses of this process, with another process's chunks behind them.
struct Mapping {
    driver: Arc<dyn Driver>,
    address: Address,
    size: u64,
    /// How many bytes from the start are mapped. It is less than all only while the mapping is being made.
    mapped: u64,
    /// The heap's peers can reach its own device, but perhaps no other.
    is_on_own_device: bool,
}

impl Mapping {
    fn reserve(driver: Arc<dyn Driver>, chunks: Chunks, is_on_own_device: bool) -> Result<Self> {
        if !chunks.chunk_size.is_multiple_of(driver.device().granularity) {
            return Err(SharingError::Unreachable("its chunks are smaller than this device can map").into());
        }
        let size = chunks.chunk_size * chunks.count;
        Ok(Self { address: driver.reserve(size)?, driver, size, mapped: 0, is_on_own_device })
    }

    /// Fetches and maps one batch at a time, so that few descriptors are open.
    fn fill(&mut self, share: &dyn Share, lease: &Lease, chunk_size: u64) -> Result<()> {
        while self.mapped < self.size {
            let batch = lease.fetch(self.mapped / chunk_size)?;
            if batch.len() as u64 > (self.size - self.mapped) / chunk_size {
                return Err(SharingError::bad_reply().into());
            }
            let files: Vec<_> =
                batch.iter().map(|it| ChunkFile { file: it.file.as_fd(), offset: it.offset }).collect();
            // SAFETY: the batch fits the part of the reservation that is still unmapped.
            unsafe { share.map_imported(self.address + self.mapped, chunk_size, &files) }?;
            self.mapped += batch.len() as u64 * chunk_size;
        }
        Ok(())
    }

    fn open_to_peers(&self, share: &dyn Share) -> Result<(), DriverError> {
        if self.is_on_own_device { share.open_to_peers(self.address, self.size) } else { Ok(()) }
    }

    fn give_back(&self) -> Result<(), DriverError> {
        if self.mapped > 0 {
            // SAFETY: these are whole mappings, and the device has been idle since each of their imports was dropped.
            retry(|| unsafe { self.driver.unmap(self.address, self.mapped) })?;
        }
        // SAFETY: it is one reservation, and now empty.
        retry(|| unsafe { self.driver.unreserve(self.address, self.size) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Err(error) = self.give_back()
            && !error.is_context_lost()
        {
            tracing::warn!("{} imported bytes stay mapped until this process ends: {error}", self.size);
        }
    }
}
