//! Reads a snapshot: `schema` picks fields out of the pickle, `history` pairs its events into lifetimes,
//! and `rows` turns those into a trace.

mod fields;
mod history;
mod rows;
mod schema;
mod stacks;
mod state;

use std::io::{self, BufReader, Read};

use self::history::History;
use crate::{ReadError, ReadOptions, Trace, pickle};

pub(crate) fn read(input: &mut BufReader<impl Read>, options: &ReadOptions) -> Result<Trace, ReadError> {
    let (pickle, root) = pickle::read(input, &options.limits)?;
    // Gzip keeps its checksum at the very end.
    io::copy(input, &mut io::sink()).map_err(ReadError::from_io)?;
    let device = schema::device(&pickle, root, options)?;
    // The pickle is by far the largest thing in memory.
    drop(pickle);
    let history = History::pair(&device);
    rows::trace(device, &history, &options.limits)
}
