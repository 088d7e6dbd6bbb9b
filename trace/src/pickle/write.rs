//! Writes protocol 2, with only the opcodes that PyTorch's browser viewer knows.

use std::io::{self, Write};

use super::opcode::*;

/// A value to pickle. A list is an iterator, so that a long one is never all in memory.
pub(crate) enum Item<'a> {
    Bool(bool),
    Int(u64),
    Text(&'static str),
    Pair(u64, u64),
    List(Box<dyn Iterator<Item = Item<'a>> + 'a>),
    Dict(Vec<(&'static str, Item<'a>)>),
}

impl<'a> Item<'a> {
    pub(crate) fn list(items: impl IntoIterator<Item = Self> + 'a) -> Self {
        Self::List(Box::new(items.into_iter()))
    }
}

pub(crate) fn write(item: Item<'_>, out: &mut impl Write) -> io::Result<()> {
    out.write_all(&[PROTO, 2])?;
    Pickler { out, memo: Vec::new() }.item(item)?;
    out.write_all(&[STOP])
}

struct Pickler<'a, W> {
    out: &'a mut W,
    /// A snapshot has a few dozen strings, over and over.
    memo: Vec<&'static str>,
}

impl<W: Write> Pickler<'_, W> {
    fn item(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Bool(flag) => self.out.write_all(&[if flag { NEWTRUE } else { NEWFALSE }]),
            Item::Int(int) => self.int(int),
            Item::Text(text) => self.text(text),
            Item::Pair(first, second) => {
                self.int(first)?;
                self.int(second)?;
                self.out.write_all(&[TUPLE2])
            }
            Item::List(mut items) => {
                self.out.write_all(&[EMPTY_LIST, MARK])?;
                items.try_for_each(|item| self.item(item))?;
                self.out.write_all(&[APPENDS])
            }
            Item::Dict(pairs) => {
                self.out.write_all(&[EMPTY_DICT, MARK])?;
                for (key, value) in pairs {
                    self.text(key)?;
                    self.item(value)?;
                }
                self.out.write_all(&[SETITEMS])
            }
        }
    }

    fn int(&mut self, int: u64) -> io::Result<()> {
        let bytes = u128::from(int).to_le_bytes();
        // LONG1 is signed, so its top bit must be clear.
        let long_len = (u64::BITS - int.leading_zeros()) as u8 / 8 + 1;
        let (head, len): (&[u8], _) = match int {
            0..0x100 => (&[BININT1], 1),
            0x100..0x8000_0000 => (&[BININT], 4),
            _ => (&[LONG1, long_len], long_len),
        };
        self.out.write_all(head)?;
        self.out.write_all(&bytes[..len.into()])
    }

    fn text(&mut self, text: &'static str) -> io::Result<()> {
        if let Some(key) = self.memo.iter().position(|&known| known == text) {
            return self.out.write_all(&[BINGET, key as u8]);
        }
        self.out.write_all(&[BINUNICODE])?;
        self.out.write_all(&(text.len() as u32).to_le_bytes())?;
        self.out.write_all(text.as_bytes())?;
        if let Ok(key) = u8::try_from(self.memo.len()) {
            self.memo.push(text);
            self.out.write_all(&[BINPUT, key])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;
    use crate::Limits;

    #[test]
    fn integers_survive_at_every_width() {
        let ints: Vec<u64> = (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit]).chain([u64::MAX]).collect();
        let mut out = Vec::new();
        write(Item::list(ints.iter().copied().map(Item::Int)), &mut out).unwrap();
        let (pickle, root) =
            crate::pickle::read(&mut BufReader::new(out.as_slice()), &Limits::default()).unwrap();
        let read: Vec<_> =
            pickle.list(root).unwrap().iter().map(|&value| pickle.int(value).unwrap()).collect();
        assert_eq!(read, ints);
    }
}
