//! The heap's promises, checked through its public API on a GPU or on host memory.

use vmheap::{Block, Config, Heap, SharingError, Sleep, Stream};

use crate::bench::{A_WHILE, Bench};
use crate::cuda::{self, Mode, Region, Tally};
use crate::error::{Error, Result, ensure};
use crate::host;
use crate::report::{Finding, Outcome};

/// Most checks get a heap of this many chunks, so that it is soon full.
const CHUNKS: u64 = 32;
const HOST_CHUNK: u64 = 2 << 20;
const MAIN: usize = 0;
const SIDE: usize = 1;

pub struct Check {
    pub name: &'static str,
    size: Size,
    body: fn(&Rig) -> Result,
}

/// The heap that a check gets.
#[derive(Clone, Copy)]
enum Size {
    Small,
    /// Default settings, under which it is the driver that says when memory has run out.
    WholeDevice,
}

const fn small(name: &'static str, body: fn(&Rig) -> Result) -> Check {
    Check { name, size: Size::Small, body }
}

pub const CHECKS: &[Check] = &[
    small("remapping rescues a fragmented heap and moves no block", remapping),
    small("copying gathers the space inside chunks", copying),
    small("a block recorded on another stream is not reused under it", recorded_use),
    small("memory changes stream only after its last use", changing_stream),
    small("a request that cannot fit leaves the heap whole", out_of_memory),
    small("a pool wakes with its addresses and contents", sleeping),
    small("a graph that allocated in its capture replays after sleep", graph),
    small("an exported block is imported at another address, and outlasts its free", sharing),
    Check {
        name: "a device that is really full refuses, and then remaps",
        size: Size::WholeDevice,
        body: full_device,
    },
];

impl Check {
    /// Runs on the bench's GPU, or with none, on the host driver.
    pub fn run(&self, bench: Option<&Bench>) -> Result {
        Rig::new(bench, self.size)?.judge(self.body)
    }
}

pub fn run_on_host() -> Vec<Finding> {
    CHECKS.iter().map(|check| Finding::new(check.name, check.run(None).map(|()| Outcome::Passed))).collect()
}

/// A heap with two streams, and the means to write and check its memory on either.
struct Rig<'a> {
    heap: Heap,
    streams: [Stream; 2],
    chunk: u64,
    /// With a tally for each stream. None on the host.
    gpu: Option<(&'a Bench<'a>, [Tally<'a>; 2])>,
}

fn region(block: &Block) -> Region {
    Region { address: block.address(), bytes: block.size() }
}

impl<'a> Rig<'a> {
    fn new(bench: Option<&'a Bench<'a>>, size: Size) -> Result<Self> {
        let (chunk, mut config) = match (size, bench) {
            (Size::Small, _) => {
                let chunk = bench.map_or(HOST_CHUNK, |bench| bench.granule.max(HOST_CHUNK));
                (chunk, Config::default().with_capacity(CHUNKS * chunk))
            }
            (Size::WholeDevice, Some(bench)) => {
                bench.ensure_may_fill()?;
                (bench.chunk, Config::default())
            }
            (Size::WholeDevice, None) => return Err(Error::NotApplicable("it needs a GPU".into())),
        };
        config.chunk_size = Some(chunk);
        let (heap, gpu) = match bench {
            Some(bench) => (
                Heap::cuda(Stream::cuda(bench.info.ordinal)?, config)?,
                Some((bench, [bench.tally()?, bench.tally()?])),
            ),
            None => (Heap::host(config)?, None),
        };
        Ok(Self { streams: [heap.default_stream().clone(), heap.new_stream()?], heap, chunk, gpu })
    }

    /// Runs a check, after which no word may have been wrong and all memory must go back to the driver.
    fn judge(&self, check: fn(&Rig) -> Result) -> Result {
        check(self)?;
        if let Some((bench, tallies)) = &self.gpu {
            [MAIN, SIDE]
                .into_iter()
                .try_for_each(|stream| tallies[stream].expect_none(&self.raw(bench, stream)))?;
        }
        self.heap.validate()?;
        self.heap.trim()?;
        ensure!(
            self.heap.memory_reserved() == 0,
            "{} bytes are still held after a trim",
            self.heap.memory_reserved()
        );
        Ok(())
    }

    fn raw(&self, bench: &Bench<'a>, stream: usize) -> cuda::Stream<'a> {
        bench.device.borrow_stream(self.streams[stream].as_raw().map_or(0, |raw| raw as u64))
    }

    /// Holds up the stream's later work, so that a missing wait shows.
    fn delay(&self, stream: usize) -> Result {
        self.streams[stream].model_work();
        self.gpu.as_ref().map_or(Ok(()), |(bench, _)| bench.kernels.spin(&self.raw(bench, stream), A_WHILE))
    }

    /// `region` is a live block's, and its size a multiple of 8; likewise for `check`.
    fn fill(&self, stream: usize, region: Region, seed: u32) -> Result {
        if let Some((bench, _)) = &self.gpu {
            return bench.kernels.fill(&self.raw(bench, stream), region, seed);
        }
        self.streams[stream].model_work();
        host::fill(region, seed);
        Ok(())
    }

    fn check(&self, stream: usize, region: Region, seed: u32) -> Result {
        if let Some((bench, tallies)) = &self.gpu {
            return bench.kernels.check(&self.raw(bench, stream), region, seed, &tallies[stream]);
        }
        self.streams[stream].model_work();
        let wrong = host::count_wrong(region, seed);
        ensure!(wrong == 0, "{wrong} words were wrong");
        Ok(())
    }

    /// A new block, filled.
    fn block(&self, stream: usize, chunks: u64, seed: u32) -> Result<Block> {
        let block = self.heap.on(&self.streams[stream]).alloc(chunks * self.chunk)?;
        self.fill(stream, region(&block), seed).map(|()| block)
    }
}

fn remapping(rig: &Rig) -> Result {
    rig.delay(MAIN)?;
    let mut blocks =
        (0..8).map(|seed| Ok((seed, rig.block(MAIN, CHUNKS / 8, seed)?))).collect::<Result<Vec<_>>>()?;
    blocks.retain(|(seed, _)| seed % 2 == 1);
    let regions: Vec<_> = blocks.iter().map(|(seed, block)| (*seed, region(block))).collect();
    let large = rig.block(MAIN, CHUNKS / 2, 100)?;
    let work = rig.heap.work();
    ensure!(work.remapped_bytes > 0 && work.copied_bytes == 0, "room was not made by remapping: {work:?}");
    regions
        .into_iter()
        .chain([(100, region(&large))])
        .try_for_each(|(seed, region)| rig.check(MAIN, region, seed))
}

fn copying(rig: &Rig) -> Result {
    let (mut blocks, bytes) = (Vec::new(), rig.chunk / 2);
    rig.delay(SIDE)?;
    for seed in 0..2 * CHUNKS as u32 {
        let block = rig.heap.alloc_movable(bytes)?;
        let pinned = block.pin(&rig.streams[SIDE])?;
        rig.fill(SIDE, Region { address: pinned.address(), bytes }, seed)?;
        blocks.push((seed, block));
    }
    blocks.retain(|(seed, _)| seed % 2 == 1);
    let large = rig.block(MAIN, CHUNKS / 4, 100)?;
    ensure!(rig.heap.work().copied_bytes > 0, "room was not made by copying");
    for (seed, block) in &blocks {
        let pinned = block.pin(&rig.streams[SIDE])?;
        rig.check(SIDE, Region { address: pinned.address(), bytes }, *seed)?;
    }
    rig.check(MAIN, region(&large), 100)
}

fn recorded_use(rig: &Rig) -> Result {
    let block = rig.block(MAIN, CHUNKS, 1)?;
    rig.streams[SIDE].wait(&rig.streams[MAIN].fence()?)?;
    block.record_stream(&rig.streams[SIDE])?;
    rig.delay(SIDE)?;
    rig.check(SIDE, region(&block), 1)?;
    drop(block);
    let again = rig.block(MAIN, CHUNKS, 2)?;
    rig.check(MAIN, region(&again), 2)
}

/// The heap imports its own block. That takes the same socket, thread and driver calls as another process would.
fn sharing(rig: &Rig) -> Result {
    rig.delay(MAIN)?;
    let block = rig.block(MAIN, CHUNKS - 1, 1)?;
    let handle = match block.export() {
        Err(vmheap::Error::Sharing(why @ SharingError::NotExportable(_))) => {
            return Err(Error::NotApplicable(why.to_string()));
        }
        handle => handle?,
    };
    let imported = rig.heap.import(&handle)?;
    drop(block);
    let _other = rig.block(MAIN, 1, 2)?;
    rig.delay(SIDE)?;
    rig.check(SIDE, Region { address: imported.address(), bytes: imported.size() }, 1)
}

fn changing_stream(rig: &Rig) -> Result {
    for (seed, stream) in (1..).zip([MAIN, SIDE, MAIN]) {
        let block = rig.block(stream, CHUNKS, seed)?;
        rig.delay(stream)?;
        rig.check(stream, region(&block), seed)?;
    }
    Ok(())
}

fn out_of_memory(rig: &Rig) -> Result {
    let first = rig.block(MAIN, CHUNKS / 2, 1)?;
    match rig.heap.alloc_batch([CHUNKS / 4 * rig.chunk, CHUNKS / 2 * rig.chunk]) {
        Err(vmheap::Error::OutOfMemory(_)) => {}
        Err(other) => return Err(other.into()),
        Ok(_) => return Err(Error::Wrong("the heap exceeded its capacity".into())),
    }
    let second = rig.block(MAIN, CHUNKS / 2, 2)?;
    rig.check(MAIN, region(&first), 1).and(rig.check(MAIN, region(&second), 2))
}

fn sleeping(rig: &Rig) -> Result {
    let pool = rig.heap.new_pool()?;
    let block = pool.on(&rig.streams[MAIN]).alloc(CHUNKS / 4 * rig.chunk)?;
    let before = region(&block);
    rig.delay(MAIN)?;
    rig.fill(MAIN, before, 1)?;
    pool.sleep(Sleep::SaveContents)?;
    drop(rig.block(MAIN, CHUNKS, 2)?);
    pool.wake()?;
    rig.check(MAIN, before, 1)
}

fn graph(rig: &Rig) -> Result {
    let Some((bench, _)) = &rig.gpu else { return Err(Error::NotApplicable("it needs a GPU".into())) };
    let (pool, stream) = (rig.heap.new_pool()?, rig.raw(bench, SIDE));
    let announced = pool.begin_capture(&rig.streams[SIDE])?;
    let (output, captured) = stream.capture(Mode::Global, || {
        let scratch = rig.block(SIDE, CHUNKS / 4, 1)?;
        let output = rig.block(SIDE, CHUNKS / 4, 2)?;
        stream.copy(output.address(), region(&scratch)).map(|()| output)
    })?;
    let _graph = announced.end();
    let (output, executable) = (output?, stream.instantiate(&captured?)?);
    for seed in 3..6 {
        stream.launch(&executable)?;
        rig.check(SIDE, region(&output), 1)?;
        pool.sleep(Sleep::DiscardContents)?;
        drop(rig.block(MAIN, CHUNKS, seed)?);
        pool.wake()?;
    }
    Ok(())
}

/// The case that vmheap exists for: all memory is taken, half of it is free but scattered, and a large request
/// comes. The new mappings must be made while the driver has nothing left for page tables.
fn full_device(rig: &Rig) -> Result {
    let mut blocks = Vec::new();
    for chunks in [(rig.heap.capacity() / rig.chunk / 32).max(1), 1] {
        loop {
            let seed = blocks.len() as u32;
            match rig.block(MAIN, chunks, seed) {
                Ok(block) => blocks.push((seed, block)),
                Err(Error::Heap(vmheap::Error::OutOfMemory(_))) => break,
                Err(error) => return Err(error),
            }
        }
    }
    let full = rig.heap.memory_allocated();
    blocks.retain(|(seed, _)| seed % 2 == 1);
    let freed_chunks = (full - rig.heap.memory_allocated()) / rig.chunk;
    let large = rig.block(MAIN, freed_chunks * 3 / 4, u32::MAX)?;
    ensure!(rig.heap.work().remapped_bytes > 0, "room was not made by remapping");
    rig.check(MAIN, region(&large), u32::MAX)?;
    blocks.iter().try_for_each(|(seed, block)| rig.check(MAIN, region(block), *seed))
}
