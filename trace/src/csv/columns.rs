//! Finds the header and says where each column is.

use super::lines::{Cells, Lines};
use crate::ReadError;
use crate::error::quoted;

/// Lines, other than comments and blank ones, that may stand above the header.
const MAX_TITLE_LINES: usize = 100;
const DELIMITERS: [u8; 4] = *b",;\t|";

/// The columns, in the order that we write them. Version 1 has the first five.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Column {
    Op,
    Id,
    Bytes,
    Stream,
    Batch,
    Pool,
    Graph,
}

impl Column {
    pub(super) const NAMES: [&str; 7] = ["op", "id", "bytes", "stream", "batch", "pool", "graph"];

    pub(super) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// Where a file keeps each column.
pub(super) struct Header {
    places: [Option<usize>; Column::NAMES.len()],
    /// Cells in the header, those that mean nothing to us included.
    pub(super) width: usize,
}

impl Header {
    /// Skips any title, and returns the header with a splitter for its delimiter.
    pub(super) fn find(lines: &mut Lines<'_>) -> Result<(Self, Cells), ReadError> {
        let mut splitters = Vec::from(DELIMITERS.map(Cells::new));
        let mut first = None;
        for _ in 0..=MAX_TITLE_LINES {
            if !lines.advance_to_content()? {
                break;
            }
            first.get_or_insert_with(|| (lines.number, quoted(lines.text())));
            for index in 0..splitters.len() {
                let cells = &mut splitters[index];
                if cells.split_line(lines.text()).unwrap_or(false)
                    && let Some(header) = Self::parse(cells).map_err(|error| error.at(lines.number))?
                {
                    return Ok((header, splitters.swap_remove(index)));
                }
            }
        }
        let wanted = "expected a PyTorch memory snapshot, or CSV with the header op,id,bytes,stream,batch";
        Err(match first {
            Some((line, text)) => ReadError::malformed(format!("{wanted}; found {text}")).at(line),
            None => ReadError::malformed(format!("{wanted}; found only comments and blank lines")),
        })
    }

    /// `None` if these cells are not meant as the header.
    fn parse(cells: &Cells) -> Result<Option<Self>, ReadError> {
        let places_of = |name: &'static str| {
            (0..cells.len()).filter(move |&place| cells.get(place).eq_ignore_ascii_case(name.as_bytes()))
        };
        let header = Self { places: Column::NAMES.map(|name| places_of(name).next()), width: cells.len() };
        if header.places.iter().flatten().count() < 2 {
            return Ok(None);
        }
        if let Some(name) = Column::NAMES.into_iter().find(|name| places_of(name).count() > 1) {
            return Err(ReadError::malformed(format!("the header has two `{name}` columns")));
        }
        match [Column::Op, Column::Id, Column::Bytes].into_iter().find(|&need| header.place(need).is_none()) {
            Some(need) => Err(ReadError::malformed(format!("the header has no `{}` column", need.name()))),
            None => Ok(Some(header)),
        }
    }

    pub(super) fn place(&self, column: Column) -> Option<usize> {
        self.places[column as usize]
    }

    /// The name and place of each of our columns that the file has.
    pub(super) fn places(&self) -> impl Iterator<Item = (&'static str, usize)> {
        Column::NAMES.into_iter().zip(self.places).filter_map(|(name, place)| Some((name, place?)))
    }
}
