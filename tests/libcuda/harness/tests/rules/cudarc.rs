//! cudarc's safe API, unchanged, on the test driver.

use cudarc::driver::{CudaContext, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use strict_gpu::{Gpu, PTX};

#[test]
fn every_kernel_runs_across_two_streams() -> Result<(), DriverError> {
    let _gpu = Gpu::new();
    let context = CudaContext::new(0)?;
    assert_eq!(context.name()?, "Strict test device");
    let (first, second) = (context.default_stream(), context.new_stream()?);
    let module = context.load_module(Ptx::from_src(PTX))?;
    assert!(module.load_function("missing").is_err());
    let [noop, spin, fill, check, add, axpy] = ["noop", "spin", "fill", "check", "add", "axpy"]
        .map(|name| module.load_function(&format!("vmheap_{name}")).unwrap());
    let (count, grid) = (4_u64, LaunchConfig::for_num_elems(4));

    let (mut left, right) = (first.alloc_zeros::<u32>(4)?, second.clone_htod(&[1_u32, 1, 1, 2])?);
    let (mut sum, mut wrong) = (second.alloc_zeros::<u32>(4)?, first.alloc_zeros::<u64>(1)?);
    let (x, mut y) = (first.clone_htod(&[1_f32, 2., 3., 4.])?, second.alloc_zeros::<f32>(4)?);
    first.memcpy_dtod(&x, &mut y)?;
    // SAFETY: the arguments are those of the kernels.
    unsafe {
        first.launch_builder(&noop).launch(grid)?;
        first.launch_builder(&spin).arg(&1000_u64).launch(grid)?;
        first.launch_builder(&fill).arg(&mut left).arg(&count).arg(&10_u32).arg(&3_u32).launch(grid)?;
        second.launch_builder(&add).arg(&mut sum).arg(&left).arg(&right).arg(&count).launch(grid)?;
        first
            .launch_builder(&check)
            .arg(&sum)
            .arg(&count)
            .arg(&11_u32)
            .arg(&3_u32)
            .arg(&mut wrong)
            .launch(grid)?;
        second.launch_builder(&axpy).arg(&2_f32).arg(&x).arg(&mut y).arg(&count).launch(grid)?;
    }
    let done = second.record_event(None)?;
    assert!(!done.try_is_complete()?);
    assert_eq!(second.clone_dtoh(&y)?, [3., 6., 9., 12.]);
    assert!(done.try_is_complete()?);
    assert_eq!((first.clone_dtoh(&sum)?, first.clone_dtoh(&wrong)?), (vec![11, 14, 17, 21], vec![1]));
    Ok(())
}
