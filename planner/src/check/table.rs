//! A map from small numbers, such as those of slots and chunks, to values.
//!
//! The model is built afresh for each plan, with an entry for each of thousands of chunks. With trees, that was most of
//! the time that the tests took.

#[derive(Clone, Debug)]
pub(super) struct Table<T>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    pub(super) fn get(&self, key: u64) -> Option<&T> {
        self.0.get(key as usize)?.as_ref()
    }

    pub(super) fn contains(&self, key: u64) -> bool {
        self.get(key).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// A key above every one that has been inserted.
    pub(super) fn unused_key(&self) -> u64 {
        self.0.len() as u64
    }

    /// Returns the value that it replaces.
    pub(super) fn insert(&mut self, key: u64, value: T) -> Option<T> {
        self.entry(key).replace(value)
    }

    pub(super) fn remove(&mut self, key: u64) -> Option<T> {
        self.0.get_mut(key as usize)?.take()
    }

    pub(super) fn get_or_default(&mut self, key: u64) -> &mut T
    where
        T: Default,
    {
        self.entry(key).get_or_insert_default()
    }

    fn entry(&mut self, key: u64) -> &mut Option<T> {
        if key >= self.unused_key() {
            self.0.resize_with(key as usize + 1, || None);
        }
        &mut self.0[key as usize]
    }
}
