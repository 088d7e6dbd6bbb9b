//! What a replay checks and finds. `policy/` has the figures of whole traces.

use vmheap::{Config, Heap, SpanState};
use vmheap_trace::{Replay, ReplayError, Trace};

const MIB: u64 = 1 << 20;

/// The first row is on line 3.
fn trace(rows: &str) -> Trace {
    Trace::read(format!("op,id,bytes,stream,batch,pool\nversion,2\n{rows}").as_bytes()).unwrap()
}

/// Changes the first byte of a host heap's only block.
fn scribble(heap: &Heap) {
    let mut spans = heap.snapshot().unwrap().arenas.into_iter().flat_map(|arena| arena.spans);
    let byte = spans.find(|span| matches!(span.state, SpanState::Live { .. })).unwrap().address as *mut u8;
    // SAFETY: the block is live and in host memory, and nothing else is touching it.
    unsafe { byte.write(!byte.read()) }
}

#[test]
fn a_changed_block_is_noticed_when_it_is_freed_at_the_end_and_around_sleep() {
    let replay = Replay::host(Config::default().with_capacity(64 * MIB));
    for (rows, after_rows, noticed_at) in [
        ("alloc,1,100\nstep\nfree,1\nstep\n", 1, 5),
        ("alloc_movable,1,100\nstep\nstep\n", 1, 5),
        ("alloc,1,100,,,1\nsleep,,,,,1\nwake,,,,,1\nfree,1\n", 1, 4),
        ("alloc,1,100,,,1\nsleep,,,,,1\nwake,,,,,1\nfree,1\n", 3, 6),
    ] {
        let trace = trace(rows);
        assert_eq!(replay.run(&trace).unwrap().verified_blocks, 1);
        let result = replay.run_observed(&trace, |at| {
            if at.rows_done == after_rows {
                scribble(at.heap);
            }
        });
        let Err(ReplayError::Corrupted { line, allocated_at, offset, .. }) = result else {
            panic!("{rows}{result:?}")
        };
        assert_eq!((line, allocated_at, offset), (noticed_at, 3, 0), "{rows}");
    }
}
