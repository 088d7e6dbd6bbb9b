//! Inference through cudarc: a copy stream brings each step's input, a kernel adds it to a cache, and
//! the cache is as large as the device allows. It needs a GPU; its test uses the strict test driver.
//!
//!     cargo run --example inference

use std::error::Error;
use std::process::ExitCode;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use vmheap::cudarc::{Buffer, stream_of};
use vmheap::{Config, Heap, Stream};

/// `vmheap_axpy(factor, xs, ys, count)` adds `factor * xs[i]` to `ys[i]`.
const KERNELS: &str = include_str!("../doctor/src/kernels.ptx");
/// Elements in one token's entry.
const WIDTH: usize = 1024;
const STEPS: usize = 4;

fn infer() -> Result<(), Box<dyn Error>> {
    // With no driver cudarc panics, whereas vmheap says what is missing. So vmheap looks first.
    let _probe = Stream::cuda(0).map_err(|error| format!("this example needs a GPU: {error}"))?;
    let context = CudaContext::new(0)?;
    let (compute, copy) = (context.new_stream()?, context.new_stream()?);
    let axpy = context.load_module(Ptx::from_src(KERNELS))?.load_function("vmheap_axpy")?;
    let heap = Heap::cuda(stream_of(&compute)?, Config::from_env()?)?;

    // The cache takes what is left once the model is loaded, less a tenth for each step's own buffers.
    let tokens = heap.available()? as usize / 10 * 9 / (WIDTH * size_of::<f32>());
    let mut cache = Buffer::<f32>::zeroed(&heap, &compute, tokens * WIDTH)?;
    println!("The cache holds {tokens} tokens in {} MiB.", heap.memory_allocated() >> 20);

    for step in 0..STEPS {
        let mut input = Buffer::<f32>::new(&heap, &copy, WIDTH)?;
        copy.memcpy_htod(&[step as f32; WIDTH], &mut input.on_mut(&copy)?)?;

        let mut entry = cache.slice_mut(step * WIDTH..(step + 1) * WIDTH)?;
        // Lending the input makes the compute stream wait for the copy. The host does not.
        let (xs, mut ys) = (input.on(&compute)?, entry.on_mut(&compute)?);
        let (factor, count) = (0.5_f32, WIDTH as u64);
        let mut launch = compute.launch_builder(&axpy);
        launch.arg(&factor).arg(&xs).arg(&mut ys).arg(&count);
        // SAFETY: these are the kernel's arguments, and both arrays have `count` elements lent to this stream.
        unsafe { launch.launch(LaunchConfig::for_num_elems(WIDTH as u32)) }?;
        // The input is freed here, but its memory is not used again until the kernel has run.
    }

    let entries = compute.clone_dtoh(&cache.slice(..STEPS * WIDTH)?.on(&compute)?)?;
    let firsts: Vec<f32> = entries.into_iter().step_by(WIDTH).collect();
    println!("Its first entries begin with {firsts:?}.");
    assert_eq!(firsts, [0.0, 0.5, 1.0, 1.5]);
    Ok(())
}

fn main() -> ExitCode {
    match infer() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn runs_on_the_strict_test_driver() {
    let gpu = strict_gpu::Gpu::new();
    gpu.set_memory(8 << 30).set_taken_by_others(2 << 30);
    infer().unwrap();
    assert!((5 << 30..6 << 30).contains(&gpu.get("peak_bytes")));
}

#[test]
fn says_when_there_is_no_gpu() {
    let gpu = strict_gpu::Gpu::new();
    gpu.set_devices(0);
    assert!(infer().unwrap_err().to_string().starts_with("this example needs a GPU: no GPU 0"));
}
