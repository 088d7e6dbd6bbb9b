//! vmheap's own part in the replay.

use vmheap::{Block, Config, Heap};

use super::allocator::Allocator;
use super::course::Course;
use crate::cuda::{Raw, Stream};
use crate::error::{Error, Result};
use crate::report::Replay;

/// The heap adopts the course's streams, as it does a framework's.
pub fn run(course: &Course, config: Config) -> Replay {
    // SAFETY: the streams are the bench's device's, and `run` drops the allocator and its blocks before it returns.
    course.run("vmheap", || unsafe { Vmheap::new(course.bench.info.ordinal, course.streams, config) })
}

struct Vmheap {
    heap: Heap,
    streams: Vec<vmheap::Stream>,
}

impl Vmheap {
    /// # Safety
    /// `streams` belong to this device, and outlive the allocator and its blocks.
    unsafe fn new(device: u32, streams: &[Stream], config: Config) -> Result<Self> {
        // SAFETY: the caller's promise is the one needed.
        let adopt = |stream: &Stream| unsafe { vmheap::Stream::from_raw(device, stream.raw() as *mut _) };
        let streams = streams.iter().map(adopt).collect::<vmheap::Result<Vec<_>>>()?;
        let default = streams.first().ok_or_else(|| Error::Wrong("the trace has no stream".into()))?;
        Ok(Self { heap: Heap::cuda(default.clone(), config)?, streams })
    }
}

impl Allocator for Vmheap {
    type Block = Block;

    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Option<(Block, Raw)>> {
        match self.heap.on(&self.streams[stream]).alloc(bytes) {
            Ok(block) => {
                let address = block.address();
                Ok(Some((block, address)))
            }
            Err(vmheap::Error::OutOfMemory(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn free(&mut self, block: Block, _: usize, users: &[usize]) -> Result {
        Ok(users.iter().try_for_each(|&user| block.record_stream(&self.streams[user]))?)
    }

    fn trim(&mut self) -> Result {
        Ok(self.heap.trim().map(drop)?)
    }

    fn peak_reserved(&mut self) -> Result<u64> {
        Ok(self.heap.max_memory_reserved())
    }
}
