//! The recorder that keeps only the newest events.

use std::fs;

use vmheap::{Config, Heap};
use vmheap_trace::{Op, Recorder, Replay, Trace};

use crate::{MIB, Tape};

const KEPT: usize = 40;

fn config() -> Config {
    Config::default().with_capacity(64 * MIB)
}

/// Fills the ring several times over.
fn churn(heap: &Heap) {
    for _ in 0..5 * KEPT {
        drop(heap.alloc(1000).unwrap());
    }
}

fn on_disk(tape: &Tape) -> Trace {
    Trace::open(tape.recorder.path()).unwrap()
}

fn failure_recurs(trace: &Trace) -> bool {
    Replay::sim(config()).run(&trace.with_failed_request().unwrap()).unwrap().oom.is_some()
}

#[test]
fn running_out_saves_the_newest_events_after_the_blocks_that_are_older() {
    let heap = Heap::sim(config()).unwrap();
    let _from_before_the_recording = heap.alloc(20 * MIB).unwrap();
    let tape = Tape::keep_last(&heap, KEPT);
    let _from_before_the_ring = heap.alloc(30 * MIB).unwrap();
    churn(&heap);
    assert!(on_disk(&tape).rows().is_empty());

    heap.alloc(16 * MIB).unwrap_err();
    let trace = on_disk(&tape);
    assert!((KEPT + 2..=KEPT + 3).contains(&trace.rows().len()));
    assert_eq!((trace.peak_requested_bytes(), trace.heap_capacity()), (50 * MIB + 1000, Some(64 * MIB)));
    assert!(failure_recurs(&trace));
}

#[test]
fn the_memory_that_an_old_graph_keeps_is_still_taken() {
    let heap = Heap::sim(config()).unwrap();
    let tape = Tape::keep_last(&heap, KEPT);
    let (pool, stream) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let input = heap.alloc(20 * MIB).unwrap();
    let capture = pool.begin_capture(&stream).unwrap();
    drop(heap.on(&stream).alloc(30 * MIB).unwrap());
    capture.keep(&input).unwrap();
    let _graph = capture.end();
    drop(input);
    churn(&heap);

    heap.alloc(16 * MIB).unwrap_err();
    assert!(failure_recurs(&on_disk(&tape)));
}

#[test]
fn every_failure_is_saved_and_the_file_stays_small() {
    let heap = Heap::sim(config()).unwrap();
    let tape = Tape::keep_last(&heap, KEPT);
    for nth in 0..3 * KEPT as u64 {
        drop(heap.alloc(1000).unwrap());
        heap.alloc((100 + nth) * MIB).unwrap_err();
        let trace = on_disk(&tape);
        assert!(
            matches!(trace.rows().last().unwrap().op, Op::Oom { bytes, .. } if bytes == (100 + nth) * MIB)
        );
        assert!(trace.rows().len() <= 2 * KEPT + 1);
    }
    assert_eq!(fs::read_dir(tape.recorder.path().parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn either_recording_has_the_capacity_of_the_last_failure() {
    let heap = Heap::sim(config()).unwrap();
    let tapes = [Tape::start(&heap), Tape::keep_last(&heap, KEPT)];
    for (fraction, is_long_after) in [(0.5, false), (0.25, false), (0.25, true), (1.0, false)] {
        if is_long_after {
            churn(&heap);
        }
        heap.set_memory_fraction(fraction).unwrap();
        heap.alloc(100 * MIB).unwrap_err();
        assert_eq!(tapes.each_ref().map(|tape| on_disk(tape).heap_capacity()), [Some(heap.capacity()); 2]);
    }
}

#[test]
fn a_save_that_fails_loses_nothing_and_a_deleted_folder_comes_back() {
    let heap = Heap::sim(config()).unwrap();
    let tape = Tape::keep_last(&heap, KEPT);
    let folder = tape.recorder.save().unwrap().parent().unwrap();
    fs::remove_dir_all(folder).unwrap();
    fs::write(folder, "in the way").unwrap();
    heap.alloc(100 * MIB).unwrap_err();
    assert!(tape.recorder.save().unwrap_err().to_string().starts_with("cannot record to "));

    fs::remove_file(folder).unwrap();
    tape.recorder.save().unwrap();
    assert!(failure_recurs(&on_disk(&tape)));
}

#[test]
fn the_setting_chooses_it_and_no_events_are_too_few() {
    let folder = tempfile::tempdir().unwrap();
    let flags =
        [("FLAGS_vmm_record_dir", folder.path().to_str().unwrap()), ("FLAGS_vmm_record_last_events", "2")];
    let heap = Heap::sim(Config::from_vars(flags).unwrap()).unwrap();
    let recorder = Recorder::if_configured(&heap).unwrap().unwrap();
    churn(&heap);
    assert_eq!(Trace::open(recorder.finish().unwrap()).unwrap().rows().len(), 2);

    let error = Recorder::keep_last(&heap, &folder, 0).unwrap_err();
    assert!(error.to_string().contains("at least one event"), "{error}");
    let error = Heap::sim(Config::from_vars([flags[1]]).unwrap()).unwrap_err();
    assert!(error.to_string().contains("FLAGS_vmm_record_dir"), "{error}");
}
