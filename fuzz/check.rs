//! What must hold for any input.

use vmheap_trace::{Op, Trace};

/// Reading ends without a panic, and whatever is accepted can be replayed on plain tables and survives
/// being written out and read again.
pub fn check(input: &[u8]) {
    let Ok(trace) = Trace::read(input) else { return };
    let mut live = vec![false; trace.block_slots()];
    for row in trace.rows() {
        match row.op {
            Op::Alloc { block, .. } => assert!(!std::mem::replace(&mut live[block.index()], true)),
            Op::Free { block, .. } => assert!(std::mem::take(&mut live[block.index()])),
            Op::Use { block, stream, .. } => {
                assert!(live[block.index()] && stream.index() < trace.stream_slots())
            }
            Op::Done { fence, .. } => assert!(fence.index() < trace.fence_slots()),
            _ => {}
        }
    }
    if let Some(recording) = trace.recording() {
        for state in recording.detail.state_at_last_oom.iter().chain([&recording.detail.final_state]) {
            assert!(state.largest_free_bytes() <= state.free_bytes());
        }
        assert!(recording.ooms.iter().all(|oom| matches!(trace.rows()[oom.row].op, Op::Oom { .. })));
    }
    let mut csv = Vec::new();
    trace.write_csv(&mut csv).unwrap();
    let again = Trace::read(csv.as_slice()).unwrap();
    assert!(again.rows().iter().map(|row| row.op).eq(trace.rows().iter().map(|row| row.op)));
}
