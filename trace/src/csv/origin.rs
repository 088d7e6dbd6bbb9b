//! The comments in which a recording gives its heap's capacity: one at the top, and another after each failure at which
//! it was different. Recordings outlive releases, so the words around the numbers must stay as they are.

const OPENING: &str = "Recorded by vmheap ";
const BEFORE_NUMBER: &str = " with a capacity of ";
const AFTER_NUMBER: &str = " bytes.";
const AT_FAILURE: &str = "When memory last ran out the heap could reserve ";
/// Each comment is well within this, and other lines may be a megabyte long.
const MAX_BYTES: usize = 256;

/// `place` says where the recording was made.
pub(crate) fn comment(place: &str, capacity: u64) -> String {
    format!("{OPENING}{place}{BEFORE_NUMBER}{capacity}{AFTER_NUMBER}")
}

pub(crate) fn failure_comment(capacity: u64) -> String {
    format!("{AT_FAILURE}{capacity}{AFTER_NUMBER}")
}

/// The capacity, if this line is a [`comment`].
pub(super) fn capacity(line: &[u8]) -> Option<u64> {
    let (_, rest) = text_of(line)?.strip_prefix(OPENING)?.split_once(BEFORE_NUMBER)?;
    leading_number(rest)
}

/// The capacity, if this line is a [`failure_comment`].
pub(super) fn capacity_at_failure(line: &[u8]) -> Option<u64> {
    leading_number(text_of(line)?.strip_prefix(AT_FAILURE)?)
}

/// A spreadsheet may have quoted a comment, or added empty cells.
fn text_of(line: &[u8]) -> Option<&str> {
    Some(str::from_utf8(&line[..line.len().min(MAX_BYTES)]).ok()?.trim_start_matches([' ', '"', '#']))
}

fn leading_number(text: &str) -> Option<u64> {
    text.split_once(AFTER_NUMBER)?.0.parse().ok()
}
