//! Unpickled values, kept in a few flat tables.
//!
//! A snapshot is mostly references to shared strings and frames, so a value is four bytes. Nothing
//! owns anything else, so neither cycles nor depth can hurt whoever drops it.

use crate::ReadError;

/// A handle into a [`Pickle`]. Equal handles are the same Python object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(u32);

const PAYLOAD_BITS: u32 = 29;

const OTHER: u32 = 0;
const SMALL_INT: u32 = 1;
const INT: u32 = 2;
const TEXT: u32 = 3;
const LIST: u32 = 4;
const DICT: u32 = 5;

impl Value {
    /// What no field that we read holds: `None`, a float, a negative or enormous integer.
    pub(super) const OTHER: Self = Self(OTHER);

    #[inline]
    fn new(tag: u32, payload: usize) -> Result<Self, ReadError> {
        if payload >> PAYLOAD_BITS != 0 {
            return Err(too_many());
        }
        Ok(Self(tag << PAYLOAD_BITS | payload as u32))
    }

    fn payload(self, tag: u32) -> Option<usize> {
        (self.0 >> PAYLOAD_BITS == tag).then_some((self.0 & ((1 << PAYLOAD_BITS) - 1)) as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Container {
    /// A list or a tuple.
    List = LIST as isize,
    /// Keys and values in turn.
    Dict = DICT as isize,
}

/// Where a container's items lie in `Pickle::items`.
#[derive(Clone, Copy, Default)]
struct Extent {
    start: u32,
    len: u32,
    capacity: u32,
}

/// Every value of one pickle.
#[derive(Default)]
pub(crate) struct Pickle {
    ints: Vec<u64>,
    text: Vec<u8>,
    text_ends: Vec<u32>,
    containers: Vec<Extent>,
    items: Vec<Value>,
}

impl Pickle {
    pub(crate) fn int(&self, value: Value) -> Option<u64> {
        match value.payload(SMALL_INT) {
            Some(small) => Some(small as u64),
            None => value.payload(INT).map(|index| self.ints[index]),
        }
    }

    /// A string's bytes, which need not be valid UTF-8.
    #[inline]
    pub(crate) fn text(&self, value: Value) -> Option<&[u8]> {
        let index = value.payload(TEXT)?;
        let start = index.checked_sub(1).map_or(0, |before| self.text_ends[before]);
        Some(&self.text[start as usize..self.text_ends[index] as usize])
    }

    pub(crate) fn list(&self, value: Value) -> Option<&[Value]> {
        value.payload(LIST).map(|index| self.items_of(index))
    }

    /// Key and value pairs, oldest first.
    pub(crate) fn dict(&self, value: Value) -> Option<&[[Value; 2]]> {
        value.payload(DICT).map(|index| self.items_of(index).as_chunks().0)
    }

    /// No less than the number of items in all containers together.
    pub(crate) fn item_count(&self) -> usize {
        self.items.len()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        size_of_val(&*self.ints)
            + self.text.len()
            + size_of_val(&*self.text_ends)
            + size_of_val(&*self.containers)
            + size_of_val(&*self.items)
    }

    #[inline]
    pub(super) fn new_int(&mut self, int: i128) -> Result<Value, ReadError> {
        match u64::try_from(int) {
            Ok(small) if small >> PAYLOAD_BITS == 0 => Value::new(SMALL_INT, small as usize),
            Ok(large) => {
                self.ints.push(large);
                Value::new(INT, self.ints.len() - 1)
            }
            Err(_) => Ok(Value::OTHER),
        }
    }

    /// Adds a string of `len` bytes and lends them to be filled in.
    pub(super) fn new_text(&mut self, len: usize) -> Result<(Value, &mut [u8]), ReadError> {
        let start = self.text.len();
        self.text_ends.push(narrow(start + len)?);
        self.text.resize(start + len, 0);
        Ok((Value::new(TEXT, self.text_ends.len() - 1)?, &mut self.text[start..]))
    }

    pub(super) fn new_container(&mut self, kind: Container) -> Result<Value, ReadError> {
        self.containers.push(Extent::default());
        Value::new(kind as u32, self.containers.len() - 1)
    }

    /// Adds items to a container. The first addition fits exactly, since most get only one; later ones
    /// move it to the end of the table with room to double.
    pub(super) fn extend(&mut self, target: Value, kind: Container, more: &[Value]) -> Result<(), ReadError> {
        let index = target
            .payload(kind as u32)
            .filter(|_| kind == Container::List || more.len().is_multiple_of(2))
            .ok_or_else(|| ReadError::malformed("items are added to something that cannot take them"))?;
        let extent = &mut self.containers[index];
        let (old_len, new_len) = (extent.len as usize, extent.len as usize + more.len());
        if new_len > extent.capacity as usize {
            let (old_start, start) = (extent.start as usize, self.items.len());
            let capacity = new_len.max(2 * old_len);
            narrow(start + capacity)?;
            self.items.extend_from_within(old_start..old_start + old_len);
            self.items.resize(start + capacity, Value::OTHER);
            (extent.start, extent.capacity) = (start as u32, capacity as u32);
        }
        extent.len = new_len as u32;
        self.items[extent.start as usize..][old_len..new_len].copy_from_slice(more);
        Ok(())
    }

    fn items_of(&self, index: usize) -> &[Value] {
        let Extent { start, len, .. } = self.containers[index];
        &self.items[start as usize..][..len as usize]
    }
}

fn narrow(count: usize) -> Result<u32, ReadError> {
    u32::try_from(count).map_err(|_| too_many())
}

#[cold]
fn too_many() -> ReadError {
    ReadError::too_large("the pickle holds more values than can be addressed")
}
