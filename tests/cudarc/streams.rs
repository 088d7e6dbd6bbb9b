//! cudarc's streams as the heap's.

use std::sync::Arc;
use std::{mem, thread};

use cudarc::driver::CudaContext;
use vmheap::cudarc::{Buffer, stream_of};

use crate::{Outcome, Rig, read, write};

#[test]
fn one_queue_is_one_stream() -> Outcome {
    let rig = Rig::new();
    assert_eq!(&stream_of(&rig.compute)?, rig.heap.default_stream());
    assert_ne!(&stream_of(&rig.copy)?, rig.heap.default_stream());
    let legacy = stream_of(&rig.context.default_stream())?;
    assert_eq!(legacy, stream_of(&CudaContext::new(0)?.default_stream())?);
    Ok(())
}

#[test]
fn a_stream_stays_the_same_however_many_come_after_it() -> Outcome {
    let rig = Rig::new();
    let theirs: Vec<_> = (0..200).map(|_| rig.context.new_stream().unwrap()).collect();
    let adopt_all = || theirs.iter().map(|it| stream_of(it).unwrap()).collect::<Vec<_>>();
    assert_eq!(adopt_all(), adopt_all());
    Ok(())
}

#[test]
fn a_stream_lives_as_long_as_it_is_held_and_no_longer() -> Outcome {
    let rig = Rig::new();
    let theirs = rig.context.new_stream()?;
    let (watch, handle, ours) = (Arc::downgrade(&theirs), theirs.cu_stream(), stream_of(&theirs)?);
    let id = ours.id();
    drop(theirs);
    ours.synchronize()?;
    drop(ours);
    assert_eq!(watch.strong_count(), 0);

    let next = rig.context.new_stream()?;
    assert_eq!(next.cu_stream(), handle);
    assert_ne!(stream_of(&next)?.id(), id);
    Ok(())
}

#[test]
fn a_stream_for_each_request_piles_nothing_up() -> Outcome {
    let rig = Rig::new();
    let weights = Buffer::<u32>::zeroed(&rig.heap, &rig.context.new_stream()?, 1)?;
    for _ in 0..100 {
        let stream = rig.context.new_stream()?;
        assert_eq!(read(&stream, &weights), [0]);
        assert_eq!(read(&stream, &Buffer::zeroed(&rig.heap, &stream, 1)?), [0]);
    }
    assert!(rig.gpu.get("streams") < 10, "{} streams", rig.gpu.get("streams"));
    Ok(())
}

#[test]
fn the_per_thread_stream_is_another_on_each_thread() -> Outcome {
    let rig = Rig::new();
    let (heap, per_thread) = (&rig.heap, rig.context.per_thread_stream());
    let here = stream_of(&per_thread)?;
    let mut buffer = Buffer::<u32>::zeroed(heap, &per_thread, 4)?;
    let mut guard = buffer.on_mut(&per_thread)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_ne!(stream_of(&per_thread).unwrap(), here);
            per_thread.memcpy_htod(&[1; 4], &mut guard).unwrap();
        });
    });
    drop(guard);
    thread::scope(|scope| drop(scope.spawn(|| write(&per_thread, &mut buffer, &[2; 2]))));
    assert_eq!(read(&per_thread, &buffer), [2, 2, 1, 1]);

    let own = Buffer::<u32>::new(heap, &per_thread, 4)?;
    let before = heap.work().events_recorded;
    drop(own);
    assert_eq!(heap.work().events_recorded, before + 1);
    Ok(())
}

#[test]
fn a_context_that_is_not_primary_is_refused() -> Outcome {
    let rig = Rig::new();
    // SAFETY: the handle is valid, and the wrapper is never dropped, which would destroy it.
    let other = unsafe { CudaContext::from_raw_context(0, rig.context.cu_device(), rig.context.cu_ctx()) }?;
    mem::forget(other.clone());
    let error = stream_of(&other.default_stream()).unwrap_err();
    assert!(error.to_string().contains("not of its device's primary context"), "{error}");
    Ok(())
}

#[test]
fn a_buffer_can_be_lent_to_a_peer() -> Outcome {
    let rig = Rig::with_devices(2);
    let peer = CudaContext::new(1)?.new_stream()?;
    rig.heap.allow_peer(1)?;
    let (mut source, mut target) = (rig.zeroed(), peer.alloc_zeros::<u32>(4)?);
    write(&rig.compute, &mut source, &[1; 4]);
    peer.memcpy_dtod(&source.on(&peer)?, &mut target)?;
    drop(source);
    drop(rig.zeroed());
    assert_eq!(peer.clone_dtoh(&target)?, [1; 4]);
    Ok(())
}
