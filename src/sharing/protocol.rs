//! The messages between an importer and an exporter.
//!
//! Each is one packet: a number, a kind, and that kind's fields, all as little-endian 64-bit words. The importer numbers
//! its requests, and a reply has the number of its request, so one that comes after its deadline is recognised.

use super::Token;
use crate::registration::Chunks;

/// How many descriptors a reply carries at most. Each end has only one batch open for each connection, and the kernel
/// counts those in transit against the sender's limit too. A round trip costs far less than mapping this many chunks.
pub(super) const BATCH: usize = 16;
pub(super) const LONGEST_MESSAGE: usize = 512;

/// Names a lease within its connection: the number of the request that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeaseId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    Open(Token),
    /// The next batch of a lease's chunks, from the one with index `first`.
    Fetch {
        lease: LeaseId,
        first: u64,
    },
    Close(LeaseId),
    /// `Close`, by an importer that will not wait for the answer. It gets none.
    Forget(LeaseId),
}

/// Where a block lies, by the exporter's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) chunks: Chunks,
    /// From the start of the first chunk to the block.
    pub(super) offset: u64,
    pub(super) size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Opened(Layout),
    /// For each descriptor that comes with it, where the chunk lies in that file.
    Fetched(Vec<u64>),
    Closed,
    NotExported,
    Failed(String),
}

fn to_bytes(number: u64, words: &[u64]) -> Vec<u8> {
    [number].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect()
}

/// The whole words of a message.
fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

impl Request {
    pub(super) fn encode(self, number: u64) -> Vec<u8> {
        match self {
            Self::Open(token) => [&to_bytes(number, &[1])[..], &token.0].concat(),
            Self::Fetch { lease, first } => to_bytes(number, &[2, lease.0, first]),
            Self::Close(lease) => to_bytes(number, &[3, lease.0]),
            Self::Forget(lease) => to_bytes(number, &[4, lease.0]),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Self)> {
        match to_words(bytes)[..] {
            [number, 1, _, _] => Some((number, Self::Open(Token(bytes[16..].try_into().ok()?)))),
            [number, 2, lease, first] => Some((number, Self::Fetch { lease: LeaseId(lease), first })),
            [number, 3, lease] => Some((number, Self::Close(LeaseId(lease)))),
            [number, 4, lease] => Some((number, Self::Forget(LeaseId(lease)))),
            _ => None,
        }
    }
}

impl Reply {
    pub(super) fn encode(&self, number: u64) -> Vec<u8> {
        match self {
            &Self::Opened(Layout { chunks, offset, size }) => {
                to_bytes(number, &[1, chunks.address, chunks.chunk_size, chunks.count, offset, size])
            }
            Self::Fetched(offsets) => to_bytes(number, &[&[2], &offsets[..]].concat()),
            Self::Closed => to_bytes(number, &[3]),
            Self::NotExported => to_bytes(number, &[4]),
            Self::Failed(why) => {
                to_bytes(number, &[5]).into_iter().chain(why.bytes()).take(LONGEST_MESSAGE).collect()
            }
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Self)> {
        match to_words(bytes)[..] {
            [number, 1, address, chunk_size, count, offset, size] => {
                let layout = Layout { chunks: Chunks { address, chunk_size, count }, offset, size };
                let is_within = offset.checked_add(size)? <= chunk_size.checked_mul(count)?;
                (is_within && size > 0).then_some((number, Self::Opened(layout)))
            }
            [number, 2, ref offsets @ ..] => Some((number, Self::Fetched(offsets.to_vec()))),
            [number, 3] => Some((number, Self::Closed)),
            [number, 4] => Some((number, Self::NotExported)),
            [number, 5, ..] => Some((number, Self::Failed(String::from_utf8_lossy(&bytes[16..]).into()))),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_outside_its_chunks_is_refused() {
        let opened = |count, offset, size| {
            Reply::Opened(Layout { chunks: Chunks { address: 0, chunk_size: 1024, count }, offset, size })
        };
        assert_eq!(Reply::decode(&opened(2, 512, 1536).encode(7)), Some((7, opened(2, 512, 1536))));
        for wrong in [opened(2, 512, 1537), opened(0, 0, 0), opened(u64::MAX, 0, 1), opened(2, u64::MAX, 2)] {
            assert_eq!(Reply::decode(&wrong.encode(7)), None, "{wrong:?}");
        }
    }

    #[test]
    fn a_long_reason_is_cut_to_fit() {
        let bytes = Reply::Failed("x".repeat(1000)).encode(1);
        assert_eq!(Reply::decode(&bytes), Some((1, Reply::Failed("x".repeat(LONGEST_MESSAGE - 16)))));
    }
}
