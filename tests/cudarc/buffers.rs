//! Contents, views, kernel arguments and bad input.

use std::ops::Bound;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use vmheap::cudarc::{Buffer, Guard, GuardMut};
use vmheap::{Config, Error, Heap, Sleep};

use crate::{Outcome, Rig, address, read, write};

const _: fn() = || {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Buffer<f32>, Guard<f32>, GuardMut<f32>)>();
};

#[test]
fn a_zeroed_buffer_hides_the_last_tenant() {
    let rig = Rig::new();
    let mut old = rig.zeroed();
    write(&rig.compute, &mut old, &[1, 2, 3, 4]);
    let old_address = address(&rig.compute, &old);
    drop(old);
    let new = rig.zeroed();
    assert_eq!((address(&rig.compute, &new), read(&rig.copy, &new)), (old_address, vec![0; 4]));
}

#[test]
fn views_reach_their_own_elements() -> Outcome {
    let rig = Rig::new();
    let (stream, mut buffer) = (&rig.compute, Buffer::<u32>::zeroed(&rig.heap, &rig.compute, 8)?);
    stream.memcpy_htod(&[1, 2, 3], &mut buffer.slice_mut(1..)?.slice_mut(..=2)?.on_mut(stream)?)?;
    let (front, mut back) = buffer.view_mut().split_at(5)?;
    stream.memcpy_dtod(&front.view().slice(2..4)?.on(stream)?, &mut back.on_mut(stream)?)?;
    stream.memset_zeros(&mut buffer.slice_mut(2..3)?.on_mut(stream)?)?;
    assert_eq!(read(stream, &buffer), [0, 1, 0, 3, 0, 2, 3, 0]);
    assert_eq!(stream.clone_dtoh(&buffer.slice(3..)?.slice(2..4)?.on(stream)?)?, [2, 3]);
    Ok(())
}

#[test]
fn guards_are_kernel_arguments() -> Outcome {
    let rig = Rig::new();
    let add = rig.context.load_module(Ptx::from_src(strict_gpu::PTX))?.load_function("vmheap_add")?;
    let (mut left, mut right, mut sum) = (rig.zeroed(), rig.zeroed(), rig.zeroed());
    write(&rig.copy, &mut left, &[1, 2, 3, 4]);
    write(&rig.copy, &mut right, &[10, 20, 30, 40]);
    // SAFETY: these are the kernel's arguments, each has three words, and all are lent to this stream.
    unsafe {
        rig.compute
            .launch_builder(&add)
            .arg(&mut sum.on_mut(&rig.compute)?)
            .arg(&left.slice(1..)?.on(&rig.compute)?)
            .arg(&right.on_mut(&rig.compute)?)
            .arg(&3_u64)
            .launch(LaunchConfig::for_num_elems(3))
    }?;
    assert_eq!(read(&rig.copy, &sum), [12, 23, 34, 0]);
    Ok(())
}

#[test]
fn work_on_one_stream_costs_no_driver_call() -> Outcome {
    let rig = Rig::new();
    let (_warm, before) = (rig.zeroed(), rig.gpu.calls("*"));
    let mut buffer = Buffer::<u32>::new(&rig.heap, &rig.compute, 4)?;
    drop(buffer.on_mut(&rig.compute)?);
    drop(buffer.on(&rig.compute)?);
    drop(buffer);
    assert_eq!(rig.gpu.calls("*"), before);
    Ok(())
}

#[test]
fn a_buffer_in_a_pool_sleeps_with_it() -> Outcome {
    let rig = Rig::new();
    let pool = rig.heap.new_pool()?;
    let mut buffer = Buffer::<u32>::from_block(pool.on(rig.heap.default_stream()).alloc(8)?)?;
    write(&rig.copy, &mut buffer, &[5, 6]);
    assert!(buffer.on(&rig.copy).map(|_guard| pool.sleep(Sleep::SaveContents))?.is_err());
    pool.sleep(Sleep::SaveContents)?;
    assert!(matches!(buffer.on(&rig.copy), Err(Error::PoolAsleep)));
    pool.wake()?;
    assert_eq!(read(&rig.compute, &buffer), [5, 6]);
    Ok(())
}

#[test]
fn an_empty_buffer_takes_no_memory() -> Outcome {
    let rig = Rig::new();
    let empty = Buffer::<u32>::zeroed(&rig.heap, &rig.compute, 0)?;
    assert!(empty.slice(..)?.is_empty() && read(&rig.copy, &empty).is_empty());
    assert_eq!(rig.heap.memory_reserved(), 0);
    Ok(())
}

#[test]
fn bad_sizes_and_ranges_are_errors() -> Outcome {
    let rig = Rig::new();
    let new = |len| Buffer::<u32>::zeroed(&rig.heap, &rig.compute, len).unwrap_err();
    assert_eq!(new(1 << 62).to_string(), "the size of 4611686018427387904 elements of u32 overflows");
    assert!(new(usize::MAX / 4).as_out_of_memory().is_some());
    let error = Buffer::<u32>::from_block(rig.heap.alloc(6)?).unwrap_err();
    assert_eq!(error.to_string(), "a block of 6 bytes is not a whole number of u32, which has 4");
    assert!(Buffer::<()>::from_block(rig.heap.alloc(6)?).is_err());

    let mut buffer = rig.zeroed();
    assert_eq!(buffer.slice(2..5).unwrap_err().to_string(), "2..5 is not a range of 4 elements");
    assert!(buffer.slice(5..).is_err() && buffer.slice(..=usize::MAX).is_err());
    assert!(buffer.slice((Bound::Excluded(usize::MAX), Bound::Unbounded)).is_err());
    assert!(buffer.slice(..2)?.slice(..3).is_err() && buffer.view_mut().split_at(5).is_err());
    assert!(buffer.slice(4..)?.is_empty());
    Ok(())
}

#[test]
fn host_memory_is_never_lent_to_a_gpu() -> Outcome {
    let (rig, host) = (Rig::new(), Heap::host(Config::default())?);
    assert!(matches!(Buffer::<u8>::new(&host, &rig.compute, 1), Err(Error::ForeignStream)));
    assert!(matches!(Buffer::<u8>::from_block(host.alloc(1)?)?.on(&rig.compute), Err(Error::ForeignStream)));
    Ok(())
}

#[test]
fn a_failed_zeroing_frees_the_buffer() {
    let rig = Rig::new();
    rig.gpu.fail_nth("cuMemsetD8Async", 1, 1);
    let error = Buffer::<u32>::zeroed(&rig.heap, &rig.compute, 4).unwrap_err();
    assert!(error.to_string().starts_with("cuMemsetD8Async failed with code 1"), "{error}");
    assert_eq!(rig.heap.memory_allocated(), 0);
}
