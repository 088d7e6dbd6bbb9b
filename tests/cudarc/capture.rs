//! Buffers in graphs.

use strict_gpu::CaptureMode;
use vmheap::cudarc::{Buffer, stream_of};

use crate::{Outcome, Rig, raw, read, write};

#[test]
fn a_graph_keeps_what_its_capture_borrowed() -> Outcome {
    let rig = Rig::new();
    let (mut input, mut output) = (rig.zeroed(), rig.zeroed());
    write(&rig.copy, &mut input, &[1, 2, 3, 4]);

    let capture = rig.heap.new_pool()?.begin_capture(rig.heap.default_stream())?;
    rig.gpu.begin_capture(raw(&rig.compute), CaptureMode::Global);
    let mut scratch = Buffer::<u32>::new(&rig.heap, &rig.compute, 4)?;
    rig.compute.memcpy_dtod(&input.on(&rig.compute)?, &mut scratch.on_mut(&rig.compute)?)?;
    // A second stream joins, and the loans order the two.
    rig.gpu.order(raw(&rig.compute), raw(&rig.copy));
    rig.compute.memset_zeros(&mut scratch.slice_mut(..1)?.on_mut(&rig.compute)?)?;
    rig.copy.memcpy_dtod(&scratch.on(&rig.copy)?, &mut output.on_mut(&rig.copy)?)?;
    rig.gpu.order(raw(&rig.copy), raw(&rig.compute));
    let executable = rig.gpu.end_capture(raw(&rig.compute)).unwrap();
    let _graph = capture.end();

    drop((input, scratch));
    rig.context.synchronize()?;
    rig.heap.trim()?;
    let _next_tenants = [(); 3].map(|()| rig.zeroed());
    rig.gpu.launch(executable, raw(&rig.compute));
    assert_eq!(read(&rig.compute, &output), [0, 2, 3, 4]);
    Ok(())
}

#[test]
fn a_capture_waits_for_a_write_from_before_it() -> Outcome {
    // The write's end has a fence only if it was not the buffer's first loan.
    for is_first_loan in [true, false] {
        let rig = Rig::new();
        let mut input = if is_first_loan { Buffer::new(&rig.heap, &rig.compute, 4)? } else { rig.zeroed() };
        let mut output = rig.zeroed();
        write(&rig.copy, &mut input, &[1; 4]);

        let capture = rig.heap.new_pool()?.begin_capture(rig.heap.default_stream())?;
        rig.gpu.begin_capture(raw(&rig.compute), CaptureMode::Global);
        rig.compute.memcpy_dtod(&input.on(&rig.compute)?, &mut output.on_mut(&rig.compute)?)?;
        let executable = rig.gpu.end_capture(raw(&rig.compute)).unwrap();
        let _graph = capture.end();

        rig.gpu.launch(executable, raw(&rig.compute));
        assert_eq!(read(&rig.compute, &output), [1; 4]);
    }
    Ok(())
}

#[test]
fn a_wait_inside_a_capture_does_not_count_outside_it() -> Outcome {
    let rig = Rig::new();
    let mut buffer = rig.zeroed();
    write(&rig.copy, &mut buffer, &[1; 4]);

    let capture = rig.heap.new_pool()?.begin_capture(&stream_of(&rig.copy)?)?;
    rig.gpu.begin_capture(raw(&rig.copy), CaptureMode::Global);
    rig.gpu.order(raw(&rig.copy), raw(&rig.compute));
    rig.compute.memset_zeros(&mut buffer.on_mut(&rig.compute)?)?;
    rig.gpu.order(raw(&rig.compute), raw(&rig.copy));
    rig.gpu.end_capture(raw(&rig.copy)).unwrap();
    let _graph = capture.end();

    assert_eq!(read(&rig.compute, &buffer), [1; 4]);
    Ok(())
}
