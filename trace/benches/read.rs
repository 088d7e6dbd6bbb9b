//! Both readers, and replay on `sim`, at two sizes, ten times apart. Equal throughput means linear growth.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Bencher, BenchmarkId, Criterion, SamplingMode, Throughput};
use rustix::time::{ClockId, clock_gettime};
use vmheap::Config;
use vmheap_trace::{Entry, Replay, RowWriter, Trace};

/// Blocks live at once.
const LIVE: u64 = 2000;

fn size(block: u64) -> u64 {
    1 + (block.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40)
}

fn csv(rows: u64) -> Vec<u8> {
    let mut writer = RowWriter::new(Vec::new()).unwrap();
    for block in 0..rows / 2 {
        writer.write(Entry::alloc(block, size(block), 0)).unwrap();
        if let Some(block) = block.checked_sub(LIVE) {
            writer.write(Entry::Free { block }).unwrap();
        }
    }
    writer.into_inner()
}

/// Laid out as Python pickles PyTorch's: keys and frames shared through the memo, a new list of frames
/// and a new action string for each event.
fn snapshot(bytes: usize) -> Vec<u8> {
    const KEYS: [&str; 8] = ["action", "addr", "size", "stream", "frames", "filename", "line", "name"];
    const FRAMES: u64 = 200;
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes(), b"\x94"].concat();
    let int = |int: u64| [&[0x8a, 6], &int.to_le_bytes()[..6]].concat();
    let mut out = b"\x80\x04}(\x8c\x06shared](".to_vec();
    out.extend(KEYS.into_iter().chain(["model.py"]).flat_map(text));
    for line in 0..FRAMES {
        out.extend([b"}\x94(h\x05h\x08h\x07h\x08h\x06", &int(line)[..], b"u"].concat());
    }
    out.extend(b"e\x8c\x0ddevice_traces]]");
    for block in LIVE.. {
        out.push(b'(');
        for (action, block) in
            [("alloc", block), ("free_requested", block - LIVE), ("free_completed", block - LIVE)]
        {
            let address = (1 << 46) + (block % (2 * LIVE)) * (1 << 24);
            out.extend(
                [b"}\x94(h\x00", &text(action)[..], b"h\x01", &int(address), b"h\x02", &int(size(block))]
                    .concat(),
            );
            out.extend(b"h\x03K\x00h\x04]\x94(");
            out.extend((0..20).flat_map(|depth| [b'h', 9 + ((block + depth) % FRAMES) as u8]));
            out.extend(b"eu");
        }
        out.push(b'e');
        if out.len() >= bytes {
            break;
        }
    }
    out.extend(b"au.");
    out
}

/// CPU time, which other work on the machine disturbs less than it does the clock.
fn on_cpu<T>(bencher: &mut Bencher, work: impl Fn() -> T) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    bencher.iter_custom(|iterations| {
        let start = now();
        (0..iterations).for_each(|_| drop(black_box(work())));
        now() - start
    });
}

fn read(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("traces");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for rows in [1_000_000, 10_000_000] {
        let input = std::cell::LazyCell::new(|| csv(rows));
        group.throughput(Throughput::Elements(rows));
        group.bench_function(BenchmarkId::new("read csv rows", rows), |bencher| {
            let input = input.as_slice();
            on_cpu(bencher, || Trace::read(input).unwrap());
        });
        let trace = std::cell::LazyCell::new(|| Trace::read(input.as_slice()).unwrap());
        group.bench_function(BenchmarkId::new("replay rows", rows), |bencher| {
            let (trace, replay) = (&*trace, Replay::sim(Config::default()));
            on_cpu(bencher, || assert!(replay.run(trace).unwrap().oom.is_none()));
        });
    }
    for bytes in [20_000_000, 200_000_000] {
        let input = std::cell::LazyCell::new(|| snapshot(bytes));
        group.throughput(Throughput::BytesDecimal(bytes as u64));
        group.bench_function(BenchmarkId::new("read snapshot bytes", bytes), |bencher| {
            let input = input.as_slice();
            on_cpu(bencher, || Trace::read(input).unwrap());
        });
    }
}

fn main() {
    read(&mut Criterion::default().configure_from_args());
}
