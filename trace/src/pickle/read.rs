//! The pickle machine: a stack, marks on it, and a memo.

use std::io::{self, BufReader, Read};

use super::opcode::*;
use super::value::{Container, Pickle, Value};
use crate::{Limits, ReadError, ReadErrorKind};

const NEWEST_PROTOCOL: u8 = 5;
/// A snapshot nests 7 deep.
const MAX_DEPTH: usize = 100;
const MAX_TEXT_BYTES: usize = 16 << 20;
/// Between two checks of memory, no more than this many small values are made.
const CHECK_EVERY: u32 = 4096;

/// Reads one pickle, and returns its values with the outermost one.
pub(crate) fn read(input: &mut BufReader<impl Read>, limits: &Limits) -> Result<(Pickle, Value), ReadError> {
    let mut machine = Machine {
        input,
        offset: 0,
        limits,
        pickle: Pickle::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    match machine.run() {
        Ok(root) => Ok((machine.pickle, root)),
        Err(error) => Err(error.within(format_args!("byte {} of the pickle", machine.offset))),
    }
}

struct Machine<'a, R> {
    input: &'a mut BufReader<R>,
    offset: u64,
    limits: &'a Limits,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<R: Read> Machine<'_, R> {
    fn run(&mut self) -> Result<Value, ReadError> {
        loop {
            for _ in 0..CHECK_EVERY {
                match self.bytes()? {
                    [STOP] if self.stack.len() == 1 && self.marks.is_empty() => return self.top(),
                    [opcode] => self.step(opcode)?,
                }
            }
            self.check_limits()?;
        }
    }

    #[inline]
    fn step(&mut self, opcode: u8) -> Result<(), ReadError> {
        use Container::{Dict, List};
        match opcode {
            PROTO => match self.bytes()? {
                [..=NEWEST_PROTOCOL] => Ok(()),
                [newer] => Err(unsupported(format!("protocol {newer} is newer than this vmheap"))),
            },
            // Frames only help a reader to buffer.
            FRAME => self.bytes::<8>().map(drop),
            MARK if self.marks.len() >= MAX_DEPTH => Err(too_deep()),
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }

            NONE => self.push(Value::OTHER),
            BINFLOAT => self.bytes::<8>().and_then(|_| self.push(Value::OTHER)),
            NEWTRUE | NEWFALSE => self.push_int((opcode == NEWTRUE).into()),
            BININT1 => self.unsigned::<1>().and_then(|int| self.push_int(int as i128)),
            BININT2 => self.unsigned::<2>().and_then(|int| self.push_int(int as i128)),
            BININT => self.bytes().and_then(|bytes| self.push_int(i32::from_le_bytes(bytes).into())),
            LONG1 => self.push_long(),
            SHORT_BINUNICODE | SHORT_BINBYTES => self.unsigned::<1>().and_then(|len| self.push_text(len)),
            BINUNICODE | BINBYTES => self.unsigned::<4>().and_then(|len| self.push_text(len)),

            EMPTY_LIST | EMPTY_TUPLE => self.gather(List, self.stack.len()),
            EMPTY_DICT => self.gather(Dict, self.stack.len()),
            TUPLE1..=TUPLE3 => {
                self.last((opcode - TUPLE1 + 1).into()).and_then(|from| self.gather(List, from))
            }
            LIST | TUPLE => self.pop_mark().and_then(|from| self.gather(List, from)),
            DICT => self.pop_mark().and_then(|from| self.gather(Dict, from)),
            APPEND => self.last(1).and_then(|from| self.add(List, from)),
            APPENDS => self.pop_mark().and_then(|from| self.add(List, from)),
            SETITEM => self.last(2).and_then(|from| self.add(Dict, from)),
            SETITEMS => self.pop_mark().and_then(|from| self.add(Dict, from)),

            MEMOIZE => self.remember(self.memo.len()),
            BINPUT => self.unsigned::<1>().and_then(|key| self.remember(key)),
            LONG_BINPUT => self.unsigned::<4>().and_then(|key| self.remember(key)),
            BINGET => self.unsigned::<1>().and_then(|key| self.recall(key)),
            LONG_BINGET => self.unsigned::<4>().and_then(|key| self.recall(key)),

            STOP => Err(ReadError::malformed("it stops with its values unfinished")),
            _ if CODE.contains(&opcode) => Err(unsupported(
                "it refers to Python code, which a memory snapshot never does; nothing was run".to_owned(),
            )),
            _ => Err(ReadError::malformed(format!("opcode {opcode:#04x} has no place in a memory snapshot"))),
        }
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(input_error)?;
        self.offset += N as u64;
        Ok(bytes)
    }

    #[inline]
    fn unsigned<const N: usize>(&mut self) -> Result<usize, ReadError> {
        Ok(self.bytes::<N>()?.iter().rev().fold(0, |int, &byte| int << 8 | usize::from(byte)))
    }

    #[inline]
    fn push(&mut self, value: Value) -> Result<(), ReadError> {
        // Outside any mark, a value can only be waiting for those nested in it.
        if self.marks.is_empty() && self.stack.len() >= 3 * MAX_DEPTH {
            return Err(too_deep());
        }
        self.stack.push(value);
        Ok(())
    }

    fn push_int(&mut self, int: i128) -> Result<(), ReadError> {
        let value = self.pickle.new_int(int)?;
        self.push(value)
    }

    fn push_long(&mut self) -> Result<(), ReadError> {
        let len = self.unsigned::<1>()?;
        let bytes = &mut [0; 255][..len];
        self.input.read_exact(bytes).map_err(input_error)?;
        self.offset += len as u64;
        let negative = bytes.last().is_some_and(|last| last & 0x80 != 0);
        if negative || bytes.iter().skip(8).any(|&byte| byte != 0) {
            return self.push(Value::OTHER);
        }
        self.push_int(bytes.iter().take(8).rev().fold(0, |int, &byte| int << 8 | i128::from(byte)))
    }

    fn push_text(&mut self, len: usize) -> Result<(), ReadError> {
        if len > MAX_TEXT_BYTES {
            return Err(ReadError::too_large("a string is past the limit of 16 MiB"));
        }
        let (value, bytes) = self.pickle.new_text(len)?;
        self.input.read_exact(bytes).map_err(input_error)?;
        self.offset += len as u64;
        self.push(value)?;
        self.check_limits()
    }

    /// Where the topmost `count` values begin. They may not reach below a mark.
    #[inline]
    fn last(&self, count: usize) -> Result<usize, ReadError> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&from| from >= floor).ok_or_else(missing_value)
    }

    fn top(&self) -> Result<Value, ReadError> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop_mark(&mut self) -> Result<usize, ReadError> {
        self.marks.pop().ok_or_else(missing_value)
    }

    /// Replaces the values from `from` up by a new container of them.
    fn gather(&mut self, kind: Container, from: usize) -> Result<(), ReadError> {
        let container = self.pickle.new_container(kind)?;
        self.pickle.extend(container, kind, &self.stack[from..])?;
        self.stack.truncate(from);
        self.push(container)
    }

    /// Moves the values from `from` up into the container below them.
    fn add(&mut self, kind: Container, from: usize) -> Result<(), ReadError> {
        let container = self.stack[self.last(self.stack.len() - from + 1)?];
        self.pickle.extend(container, kind, &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(())
    }

    /// Picklers count up from 0 or 1, so the memo is a table and a key far past its end is damage.
    fn remember(&mut self, key: usize) -> Result<(), ReadError> {
        let value = self.top()?;
        if key > self.memo.len() + 1 {
            return Err(ReadError::malformed(format!("memo key {key} is out of sequence")));
        }
        if key >= self.memo.len() {
            self.memo.resize(key + 1, Value::OTHER);
        }
        self.memo[key] = value;
        Ok(())
    }

    #[inline]
    fn recall(&mut self, key: usize) -> Result<(), ReadError> {
        match self.memo.get(key) {
            Some(&value) => self.push(value),
            None => Err(ReadError::malformed(format!("memo key {key} is used before it is set"))),
        }
    }

    fn check_limits(&self) -> Result<(), ReadError> {
        let memory = self.pickle.memory_bytes() + size_of_val(&*self.stack) + size_of_val(&*self.memo);
        let limit = self.limits.snapshot_memory;
        if memory as u64 > limit {
            return Err(ReadError::too_large(format!(
                "its values are past the limit of {limit} bytes of memory"
            )));
        }
        Ok(())
    }
}

#[cold]
fn input_error(error: io::Error) -> ReadError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            ReadError::new(ReadErrorKind::Cut, "it ends early: the file is cut short")
        }
        _ => ReadError::from_io(error),
    }
}

fn unsupported(message: String) -> ReadError {
    ReadError::new(ReadErrorKind::Unsupported, message)
}

#[cold]
fn missing_value() -> ReadError {
    ReadError::malformed("an opcode lacks its operands")
}

#[cold]
fn too_deep() -> ReadError {
    ReadError::too_large(format!("it nests past the limit of {MAX_DEPTH} levels"))
}
