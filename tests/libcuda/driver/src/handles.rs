//! Objects named by opaque handles.

use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::abi::Handle;
use crate::status::{Result, violation};

/// The objects of one kind. The handle freed last is the next one given out, to catch code that takes a
/// handle's value for an identity.
pub struct Table<T> {
    kind: &'static str,
    base: Handle,
    items: Slab<T>,
}

impl<T> Table<T> {
    /// Tables with different tags share no handle, so one kind cannot pass for another.
    pub fn new(kind: &'static str, tag: u8) -> Self {
        Self { kind, base: Handle::from(tag) << 32, items: Slab::new() }
    }

    fn key(&self, handle: Handle) -> usize {
        handle.wrapping_sub(self.base) as usize
    }

    pub fn insert(&mut self, item: T) -> Handle {
        self.base + self.items.insert(item) as Handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        match self.items.get(self.key(handle)) {
            Some(item) => Ok(item),
            None => violation!(INVALID_HANDLE, "{handle:#x} is not a live {}", self.kind),
        }
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.get(handle)?;
        Ok(&mut self[handle])
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.get(handle)?;
        Ok(self.items.remove(self.key(handle)))
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.items.iter().map(|(_, item)| item)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.items.retain(|_, item| keep(item));
    }
}

/// For handles already checked.
impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.items[self.key(handle)]
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        let key = self.key(handle);
        &mut self.items[key]
    }
}
