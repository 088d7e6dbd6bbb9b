//! Splits input into numbered lines, and lines into cells.

use std::io::BufRead;

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::origin;
use crate::ReadError;

/// The longest line, or row of several lines.
const MAX_ROW_BYTES: usize = 1 << 20;
/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 1 << 14;
/// A recorder writes its comment on line 3, and people put titles above that.
const LAST_ORIGIN_LINE: u32 = 200;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Lines that end in LF, CRLF or CR. A CSV library would count records instead, and would not say
/// whether the last line was finished.
pub(super) struct Lines<'a> {
    input: &'a mut dyn BufRead,
    text: Vec<u8>,
    after_cr: bool,
    /// The current line's number, from 1.
    pub(super) number: u32,
    /// Whether a line break follows it.
    pub(super) finished: bool,
    /// From the last of the recorder's comments that has been passed.
    pub(super) heap_capacity: Option<u64>,
}

impl<'a> Lines<'a> {
    pub(super) fn new(input: &'a mut dyn BufRead) -> Self {
        Self { input, text: Vec::new(), after_cr: false, number: 0, finished: true, heap_capacity: None }
    }

    pub(super) fn text(&self) -> &[u8] {
        self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.text)
    }

    /// Moves to the next line that is neither blank nor a comment. False at the end.
    pub(super) fn advance_to_content(&mut self) -> Result<bool, ReadError> {
        while self.advance()? {
            if self.number <= LAST_ORIGIN_LINE && self.heap_capacity.is_none() {
                self.heap_capacity = origin::capacity(self.text());
            }
            let text = self.text().trim_ascii_start();
            if !text.is_empty() && !is_comment(text) {
                return Ok(true);
            }
            self.heap_capacity = origin::capacity_at_failure(text).or(self.heap_capacity);
        }
        Ok(false)
    }

    fn advance(&mut self) -> Result<bool, ReadError> {
        self.text.clear();
        self.finished = false;
        self.number = self.number.checked_add(1).ok_or_else(|| ReadError::too_large("too many lines"))?;
        while !self.finished {
            let buffer = self.input.fill_buf().map_err(|error| ReadError::from_io(error).at(self.number))?;
            let Some(&first) = buffer.first() else { return Ok(!self.text.is_empty()) };
            let start = usize::from(self.after_cr && first == b'\n');
            let rest = &buffer[start..];
            let end = memchr::memchr2(b'\n', b'\r', rest);
            self.text.extend_from_slice(&rest[..end.unwrap_or(rest.len())]);
            self.finished = end.is_some();
            self.after_cr = end.is_some_and(|end| rest[end] == b'\r');
            let used = start + end.map_or(rest.len(), |end| end + 1);
            self.input.consume(used);
            if self.text.len() > MAX_ROW_BYTES {
                let message = "the line is past the limit of 1 MiB: is this a trace?";
                return Err(ReadError::too_large(message).at(self.number));
            }
        }
        Ok(true)
    }
}

/// Whether a line, or its first cell, is a comment. A spreadsheet's error value begins like one, and so
/// does a header whose first column numbers the rows.
#[inline]
pub(super) fn is_comment(text: &[u8]) -> bool {
    const LOOKALIKES: [&str; 10] =
        ["#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#,op,", "#;op;", "#\top\t"];
    let begins =
        |with: &str| text.get(..with.len()).is_some_and(|start| start.eq_ignore_ascii_case(with.as_bytes()));
    text.starts_with(b"#") && !LOOKALIKES.into_iter().any(begins)
}

/// The cells of one row.
pub(super) struct Cells {
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    used: usize,
    count: usize,
    pub(super) delimiter: u8,
}

impl Cells {
    pub(super) fn new(delimiter: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).build();
        Self {
            parser,
            bytes: vec![0; MAX_ROW_BYTES + 1],
            ends: vec![0; MAX_COLUMNS],
            used: 0,
            count: 0,
            delimiter,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// A cell without its quotes and padding; empty past the end of the row.
    pub(super) fn get(&self, index: usize) -> &[u8] {
        if index >= self.count {
            return b"";
        }
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        match self.bytes[start..self.ends[index]].trim_ascii() {
            // The parser leaves quotes that follow a space.
            [b'"', inner @ .., b'"'] => inner.trim_ascii(),
            cell => cell,
        }
    }

    /// Splits one line. False if it ends inside quotes.
    pub(super) fn split_line(&mut self, text: &[u8]) -> Result<bool, ReadError> {
        self.parser.reset();
        (self.used, self.count) = (0, 0);
        self.feed(text)
    }

    /// Splits the row that begins on the current line, taking more lines while a quoted cell goes on.
    pub(super) fn split_row(&mut self, lines: &mut Lines<'_>) -> Result<(), ReadError> {
        let first = lines.number;
        let mut whole = self.split_line(lines.text()).map_err(|error| error.at(first))?;
        while !whole {
            if !lines.advance()? {
                return Err(ReadError::malformed("a quotation mark is never closed").at(first));
            }
            whole = self.feed(lines.text()).map_err(|error| error.at(first))?;
        }
        Ok(())
    }

    fn feed(&mut self, text: &[u8]) -> Result<bool, ReadError> {
        // To the parser, empty input means the end of the file.
        for piece in [text, b"\n"].into_iter().filter(|piece| !piece.is_empty()) {
            let (result, _, bytes, cells) =
                self.parser.read_record(piece, &mut self.bytes[self.used..], &mut self.ends[self.count..]);
            self.used += bytes;
            self.count += cells;
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::Record | ReadRecordResult::End => return Ok(true),
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => {
                    return Err(ReadError::too_large(format!(
                        "the row is past the limit of 1 MiB or {MAX_COLUMNS} columns: is a quotation mark left open?"
                    )));
                }
            }
        }
        Ok(false)
    }
}
