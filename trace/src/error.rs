//! Why a trace could not be read.

use std::{fmt, io};

/// Why a trace could not be read. It prints as one sentence, after the line where there is one.
#[derive(Clone, Debug, thiserror::Error)]
pub struct ReadError(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ReadErrorKind,
    line: Option<u32>,
    message: String,
}

/// The kinds of [`ReadError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadErrorKind {
    /// The operating system could not supply the bytes.
    Io,
    /// The input is in no format that we know, is damaged, or is ambiguous.
    Malformed,
    /// The input ends early.
    Cut,
    /// A row contradicts the rows before it.
    Inconsistent,
    /// The input is sound but asks for what this version does not do.
    Unsupported,
    /// The input is past one of the [`Limits`](crate::Limits).
    TooLarge,
}

impl ReadError {
    /// What kind of fault this is.
    pub fn kind(&self) -> ReadErrorKind {
        self.0.kind
    }

    /// The line of a CSV file, from 1, comments counted.
    pub fn line(&self) -> Option<u32> {
        self.0.line
    }

    #[cold]
    pub(crate) fn new(kind: ReadErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, line: None, message: message.into() }))
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(ReadErrorKind::Malformed, message)
    }

    pub(crate) fn inconsistent(message: impl Into<String>) -> Self {
        Self::new(ReadErrorKind::Inconsistent, message)
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(ReadErrorKind::TooLarge, message)
    }

    pub(crate) fn at(mut self, line: u32) -> Self {
        self.0.line = Some(line);
        self
    }

    /// Says where, in input that has no lines.
    pub(crate) fn within(mut self, place: fmt::Arguments<'_>) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Recovers the error that one of our own readers sent through `io::Read`, or wraps a foreign one.
    pub(crate) fn from_io(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new(ReadErrorKind::Io, format!("cannot read: {error}")))
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.0.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

/// Input quoted for a message: short, and with no control character to reach a terminal.
pub(crate) fn quoted(text: &[u8]) -> String {
    const MOST: usize = 48;
    let more = if text.len() > MOST { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&text[..text.len().min(MOST)]))
}
