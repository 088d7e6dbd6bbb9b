//! The `cudarc` module under real cudarc calls, on the strict test driver: any race fails the test.

mod buffers;
mod capture;
mod races;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use strict_gpu::Gpu;
use vmheap::cudarc::{Buffer, stream_of};
use vmheap::{Config, Heap};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The fields are in the order that they must be dropped.
struct Rig {
    heap: Heap,
    /// The heap's default stream.
    compute: Arc<CudaStream>,
    copy: Arc<CudaStream>,
    context: Arc<CudaContext>,
    gpu: Gpu,
}

impl Rig {
    fn new() -> Self {
        Self::with_devices(1)
    }

    fn with_devices(count: u32) -> Self {
        let gpu = Gpu::new();
        gpu.set_devices(count);
        let context = CudaContext::new(0).unwrap();
        let (compute, copy) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let heap =
            Heap::cuda(stream_of(&compute).unwrap(), Config::default().with_capacity(1 << 30)).unwrap();
        Self { heap, compute, copy, context, gpu }
    }

    /// Four words, with their zeroing queued on the compute stream.
    fn zeroed(&self) -> Buffer<u32> {
        Buffer::zeroed(&self.heap, &self.compute, 4).unwrap()
    }

    /// How often the host has waited for the device.
    fn host_waits(&self) -> u64 {
        self.gpu.calls("cuStreamSynchronize,cuEventSynchronize,cuCtxSynchronize")
    }
}

fn read(stream: &Arc<CudaStream>, buffer: &Buffer<u32>) -> Vec<u32> {
    stream.clone_dtoh(&buffer.on(stream).unwrap()).unwrap()
}

fn write(stream: &Arc<CudaStream>, buffer: &mut Buffer<u32>, words: &[u32]) {
    stream.memcpy_htod(words, &mut buffer.on_mut(stream).unwrap()).unwrap();
}

fn raw(stream: &CudaStream) -> strict_gpu::Stream {
    strict_gpu::Stream::from_ptr(stream.cu_stream())
}

fn address(stream: &Arc<CudaStream>, buffer: &Buffer<u32>) -> u64 {
    cudarc::driver::DevicePtr::device_ptr(&buffer.on(stream).unwrap(), stream).0
}
