//! Our CSV format, which `docs/traces.md` specifies.

mod columns;
mod lines;
mod number;
mod read;
mod utf16;
mod write;

pub(crate) use self::read::read;
pub use self::write::RowWriter;

/// The newest format version that we read and write.
const VERSION: u64 = 2;
