//! Which rows each call becomes.

use vmheap::{Config, Heap, Sleep};
use vmheap_trace::{Op, Replay, Trace};

use crate::{MIB, Tape};

fn heap() -> Heap {
    Heap::sim(Config::default().with_capacity(64 * MIB)).unwrap()
}

/// The first cell of each row but the fences. The file must replay, too.
fn ops(tape: Tape) -> String {
    let text = tape.text();
    let outcome = Replay::host(heap().config()).run(&Trace::read(text.as_bytes()).unwrap()).unwrap();
    assert!(outcome.oom.is_none(), "{text}");
    let ops = text.lines().skip(3).filter_map(|line| line.split(',').next());
    ops.filter(|op| !["fence", "done"].contains(op)).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_call_has_its_row() {
    let heap = heap();
    let (side, pool, tape) = (heap.new_stream().unwrap(), heap.new_pool().unwrap(), Tape::start(&heap));
    let block = heap.alloc(MIB).unwrap();
    block.record_stream(&side).unwrap();
    block.finish_on(&side).unwrap();
    drop(heap.alloc_movable(MIB).unwrap().pin(&side).inspect(|_| heap.mark_step()).unwrap());
    heap.alloc(65 * MIB).unwrap_err();
    heap.trim().unwrap();
    let capture = pool.begin_capture(heap.default_stream()).unwrap();
    capture.join(&side).unwrap();
    capture.keep(&block).unwrap();
    drop(capture.end());
    pool.sleep(Sleep::DiscardContents).unwrap();
    pool.wake().unwrap();
    drop((pool, block));
    assert_eq!(
        ops(tape),
        "alloc use finish_on alloc_movable pin mark_step unpin free oom empty_cache begin_capture \
         join_capture keep end_capture drop_graph sleep wake drop_pool free"
    );
}

#[test]
fn batches_stay_apart_and_keep_their_unrounded_sizes() {
    let heap = heap();
    let tape = Tape::start(&heap);
    let _blocks = (heap.alloc_batch([1, 0, 2]), heap.alloc_batch([3]), heap.alloc(4));
    let trace = tape.trace();
    let allocs = trace.rows().iter().filter_map(|row| match row.op {
        Op::Alloc { bytes, batch, .. } => Some(format!("{bytes} {batch:?}")),
        _ => None,
    });
    assert_eq!(allocs.collect::<Vec<_>>(), ["1 First", "2 Continued", "3 First", "4 None"]);
}

#[test]
fn a_block_is_freed_when_the_pin_that_outlived_it_ends() {
    let heap = heap();
    let tape = Tape::start(&heap);
    let pinned = heap.alloc(MIB).unwrap().pin(heap.default_stream()).unwrap();
    heap.mark_step();
    drop(pinned);
    assert_eq!(ops(tape), "alloc pin mark_step unpin free");
}

#[test]
fn a_wake_that_ran_out_of_memory_is_a_failed_request() {
    let heap = heap();
    let (pool, tape) = (heap.new_pool().unwrap(), Tape::start(&heap));
    let _weights = pool.on(heap.default_stream()).alloc(40 * MIB).unwrap();
    pool.sleep(Sleep::DiscardContents).unwrap();
    let other = heap.alloc(40 * MIB).unwrap();
    pool.wake().unwrap_err();
    drop(other);
    pool.wake().unwrap();
    assert_eq!(ops(tape), "alloc sleep alloc oom free wake");
}

#[test]
fn a_late_start_begins_with_what_is_live_and_leaves_out_what_it_never_saw() {
    let heap = heap();
    let side = heap.new_stream().unwrap();
    // Together these are more than the device holds.
    let sleepers = [(); 2].map(|()| {
        let pool = heap.new_pool().unwrap();
        let block = pool.on(&side).alloc(40 * MIB).unwrap();
        pool.sleep(Sleep::DiscardContents).unwrap();
        (pool, block)
    });
    let (block, _movable) = (heap.alloc(30 * MIB).unwrap(), heap.alloc_movable(MIB).unwrap());
    let pins = (block.pin(&side).unwrap(), heap.alloc(MIB).unwrap().pin(&side).unwrap());
    let capture = heap.new_pool().unwrap().begin_capture(heap.default_stream()).unwrap();

    let tape = Tape::start(&heap);
    capture.join(&heap.new_stream().unwrap()).unwrap();
    capture.keep(&block).unwrap();
    drop((capture.end(), pins, block));
    sleepers[1].0.wake().unwrap();
    assert_eq!(ops(tape), "alloc sleep alloc sleep alloc alloc_movable drop_pool finish_on free wake");
}

#[test]
fn a_start_among_busy_threads_misses_nothing_and_repeats_nothing() {
    let heap = Heap::sim(Config::default()).unwrap();
    let mut tapes = Vec::new();
    std::thread::scope(|scope| {
        let churn = || {
            let stream = heap.new_stream().unwrap();
            let mut held = [const { None }; 7];
            (0..500).for_each(|nth| held[nth % 7] = Some(heap.on(&stream).alloc(nth as u64 * 9001).unwrap()));
        };
        (0..4).for_each(|_| drop(scope.spawn(churn)));
        tapes.extend((0..8).map(|_| Tape::start(&heap)));
    });
    for trace in tapes.into_iter().map(Tape::trace) {
        let count = |wanted: fn(&Op) -> bool| trace.rows().iter().filter(|row| wanted(&row.op)).count();
        assert_eq!(count(|op| matches!(op, Op::Alloc { .. })), count(|op| matches!(op, Op::Free { .. })));
    }
}

#[test]
fn a_block_of_the_default_pool_stays_there_in_a_capture() {
    let heap = heap();
    let (stream, pool, tape) = (heap.default_stream(), heap.new_pool().unwrap(), Tape::start(&heap));
    let capture = pool.begin_capture(stream).unwrap();
    let block = heap.default_pool().on(stream).alloc(MIB).unwrap();
    let _graph = capture.end();
    pool.sleep(Sleep::DiscardContents).unwrap();
    drop(block.pin(stream).unwrap());
    assert_eq!(ops(tape), "begin_capture alloc keep end_capture sleep pin unpin");
}
