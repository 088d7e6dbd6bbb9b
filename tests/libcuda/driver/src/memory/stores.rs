//! The stores that a process has open: its own, and one for each process from which it has imported memory.
//!
//! A *physical address* is a store's number times `CAPACITY`, plus an offset in that store. The process's own store is
//! number 0. Any number of imports from one process cost one descriptor, as they cost none on a GPU.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;

use super::store::{CAPACITY, Note, Store};

struct Peer {
    store: Store,
    imports: usize,
}

#[derive(Default)]
pub struct Stores {
    /// Made at first use, so that a child forked before `cuInit` does not share it.
    own: OnceLock<Store>,
    /// By the physical address of their first byte.
    peers: BTreeMap<u64, Peer>,
}

pub fn is_imported(physical: u64) -> bool {
    physical >= CAPACITY
}

/// The physical address of the first byte of the store that holds `physical`.
pub fn base_of(physical: u64) -> u64 {
    physical - physical % CAPACITY
}

impl Stores {
    pub fn own(&self) -> &Store {
        self.own.get_or_init(Store::new)
    }

    /// The store that holds a physical byte, and the byte's offset in it.
    pub fn locate(&self, physical: u64) -> (&Store, u64) {
        let store = if is_imported(physical) { &self.peers[&base_of(physical)].store } else { self.own() };
        (store, physical % CAPACITY)
    }

    /// The physical address of `offset` in the store with this identity, if that store is open.
    pub fn find(&self, identity: u64, offset: u64) -> Option<u64> {
        if self.own().identity == identity {
            return Some(offset);
        }
        self.peers.iter().find(|(_, peer)| peer.store.identity == identity).map(|(base, _)| base + offset)
    }

    /// Holds the allocation at `offset` of another process's store, and returns its physical address.
    pub fn hold(&mut self, path: &str, identity: u64, offset: u64) -> io::Result<u64> {
        let base = match self.find(identity, 0) {
            Some(base) => base,
            None => {
                let mut bases = (1..u64::MAX / CAPACITY).map(|number| number * CAPACITY);
                let base =
                    bases.find(|base| !self.peers.contains_key(base)).ok_or(io::ErrorKind::QuotaExceeded)?;
                self.peers.insert(base, Peer { store: Store::open(path)?, imports: 0 });
                base
            }
        };
        let peer = self.peers.get_mut(&base).expect("the store is another process's");
        peer.imports += 1;
        peer.store.hold(offset);
        Ok(base + offset)
    }

    /// Undoes `hold`, and says whether that closed the store.
    pub fn let_go(&mut self, physical: u64) -> bool {
        let base = base_of(physical);
        let peer = self.peers.get_mut(&base).expect("the allocation is held");
        peer.store.let_go(physical - base);
        peer.imports -= 1;
        peer.imports == 0 && self.peers.remove(&base).is_some()
    }

    /// The notes written since the last call, each with the base of its store.
    pub fn new_notes(&mut self) -> Vec<(u64, Note)> {
        let own = self.own.get_mut().map(|store| (0, store));
        let mut notes = Vec::new();
        for (base, store) in
            own.into_iter().chain(self.peers.iter_mut().map(|(&base, peer)| (base, &mut peer.store)))
        {
            while let Some(note) = store.next_note() {
                notes.push((base, note));
            }
        }
        notes
    }
}
