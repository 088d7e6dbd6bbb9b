//! The start and end of a process: a missing driver, exit, and fork.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs, thread};

use strict_gpu::Gpu;
use vmheap::{Config, Error, Heap, Sleep, Stream, Unavailable};

use crate::rig::*;

fn why_unavailable(device: u32) -> Unavailable {
    match Stream::cuda(device).and_then(|stream| Heap::cuda(stream, Config::default())) {
        Err(Error::Unavailable(why)) => why,
        other => panic!("{other:?}"),
    }
}

/// This process may have loaded the test driver, so the test runs itself again in one that cannot.
#[test]
fn no_driver_is_an_error() {
    const IN_CHILD: &str = "VMHEAP_TEST_WITHOUT_DRIVER";
    if env::var_os(IN_CHILD).is_some() {
        let why = why_unavailable(0);
        assert!(matches!(why, Unavailable::NoDriver { .. }));
        return println!("{why}");
    }
    // The loader stops at the first file of that name, so this hides a real driver too.
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libcuda.so.1"), "").unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "process::no_driver_is_an_error", "--nocapture"]);
    let output = child.env(IN_CHILD, "1").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("no CUDA driver"), "{output:?}");
}

#[test]
fn no_gpu_is_an_error() {
    for (count, ordinal) in [(0, 0), (2, 2)] {
        let gpu = Gpu::new();
        gpu.set_devices(count);
        let Unavailable::NoDevice { ordinal: asked, count: seen, .. } = why_unavailable(ordinal) else {
            panic!()
        };
        assert_eq!((asked, seen), (ordinal, count));
    }
}

#[test]
fn no_vmm_is_an_error() {
    let gpu = Gpu::new();
    gpu.set_vmm(false);
    assert!(matches!(why_unavailable(0), Unavailable::NoVmm { ordinal: 0, .. }));
}

#[test]
fn blocks_outlive_the_heaps_handle_and_go_on_any_thread() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    let blocks = [heap.on(&stream), pool.on(&stream)].map(|on| gpu.stamped(on, CHUNK, 1));
    drop((heap, pool));
    for block in blocks.into_iter().rev() {
        gpu.verify(&stream, &block, 1);
        thread::spawn(|| drop(block)).join().unwrap();
    }
    assert_eq!((gpu.live().bytes, gpu.live().reservations), (0, 0));
}

#[test]
fn a_heap_that_cannot_fence_at_the_end_waits_for_the_device() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    drop(gpu.stamped(heap.on(&stream), CHUNK, 1));
    gpu.fail_from("cuEventRecord", 1, UNKNOWN_ERROR);
    drop(heap);
    assert_eq!(gpu.live().bytes, 0);
}

#[test]
fn everything_can_be_dropped_after_the_driver_has_shut_down() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let (pool, other) = (heap.new_pool().unwrap(), heap.new_stream().unwrap());
    let (captured, output) = gpu.capture(&pool, &stream, || gpu.stamped(heap.on(&stream), CHUNK, 1));
    let block = heap.alloc(CHUNK).unwrap();
    let (pinned, fence) = (block.pin(&other).unwrap(), other.fence().unwrap());
    gpu.shut_down();
    drop((pinned, block, captured, output, pool, fence, other, stream));
    assert!(matches!(heap.trim(), Err(Error::ContextLost(cause)) if cause.code() == 4));
    assert_eq!(heap.memory_allocated(), 0);
}

#[test]
fn a_forked_child_is_refused_and_calls_nothing() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let pool = heap.new_pool().unwrap();
    let mut block = Some(gpu.stamped(pool.on(&stream), CHUNK, 1));
    let (is_over, mut statuses) = (AtomicBool::new(false), Vec::new());
    thread::scope(|scope| {
        // So that some forks find the lock held, by a thread that the child does not have.
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                heap.validate().unwrap();
            }
        });
        for _ in 0..8 {
            // SAFETY: the child takes no lock but glibc's, which a fork resets, and leaves by `_exit`.
            let child = unsafe { libc::fork() };
            if child == 0 {
                // SAFETY: no precondition. It ends a child that hangs.
                unsafe { libc::alarm(20) };
                let results = [
                    heap.alloc(CHUNK).map(drop),
                    heap.trim().map(drop),
                    pool.sleep(Sleep::DiscardContents),
                    stream.synchronize(),
                    Heap::cuda(stream.clone(), config(8)).map(drop),
                    block.take().map_or(Ok(()), |block| block.record_stream(&stream)),
                ];
                let is_refused = results.iter().all(|result| matches!(result, Err(Error::Forked)));
                // SAFETY: the originals are never dropped, since `_exit` follows.
                drop(unsafe { (std::ptr::read(&pool), std::ptr::read(&heap), std::ptr::read(&stream)) });
                // SAFETY: no precondition.
                unsafe { libc::_exit(i32::from(!is_refused || gpu.calls_after_fork() > 0)) }
            }
            let mut status = -1;
            // SAFETY: the pointer is to a local.
            unsafe { libc::waitpid(child, &raw mut status, 0) };
            statuses.push(status);
        }
        is_over.store(true, Relaxed);
    });
    assert_eq!(statuses, [0; 8]);
    gpu.verify(&stream, block.as_ref().unwrap(), 1);
}
