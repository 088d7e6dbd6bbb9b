//! vmheap's own part in the replay.

use std::time::Instant;

use vmheap::{Block, Config, Heap};
use vmheap_trace::Trace;

use super::Allocator;
use crate::cuda::{Raw, Stream};
use crate::error::{Error, Result};
use crate::report::{Ending, Replay};

pub struct Vmheap {
    heap: Heap,
    streams: Vec<vmheap::Stream>,
}

impl Vmheap {
    /// # Safety
    /// `streams` belong to this device, and outlive the allocator and its blocks.
    pub unsafe fn new(device: u32, streams: &[Stream], config: Config) -> Result<Self> {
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

/// With no GPU: `vmheap replay` on the host driver, which stamps each block rather than filling it.
pub fn on_host(trace: &Trace, config: Config) -> Replay {
    let (start, mut report) =
        (Instant::now(), Replay { allocator: "vmheap (host)".into(), ..Replay::default() });
    match vmheap_trace::Replay::host(config)
        .run_observed(trace, |progress| report.rows = progress.rows_done as u64)
    {
        Ok(outcome) => {
            report.ending =
                outcome.oom.map_or(Ending::Completed, |oom| Ending::OutOfMemory { line: oom.line });
            report.peak_requested_bytes = outcome.peak_requested_bytes;
            report.peak_reserved_bytes = outcome.peak_reserved_bytes;
            report.verified_blocks = outcome.verified_blocks;
        }
        Err(error) => report.ending = Ending::Failed { reason: error.to_string() },
    }
    Replay { seconds: start.elapsed().as_secs_f64(), ..report }
}
