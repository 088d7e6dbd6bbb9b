//! A device's primary context, bound around each call.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice, CUevent};
use parking_lot::Mutex;

use super::api::{Api, call};
use crate::driver::fork::Process;
use crate::driver::insist;
use crate::error::{DriverError, Error, Unavailable};

const CAPTURE_MODE_RELAXED: c_uint = 2;
const EVENT_DISABLE_TIMING: c_uint = 2;
/// Events kept for recording again. Few, since each stream that is made or adopted apart from a heap has
/// its own `Context`, and would keep all that its worst burst needed.
const SPARE_EVENTS: usize = 4;

/// One of the driver's opaque pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Opaque<T>(pub(super) T);

// SAFETY: the pointer is never followed here, and the driver's objects may be used from any thread.
unsafe impl<T> Send for Opaque<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Opaque<*mut T> {}

/// One reference to a device's primary context.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) api: &'static Api,
    pub(super) device: CUdevice,
    pub(super) ordinal: u32,
    raw: Opaque<CUcontext>,
    process: Process,
    spare_events: Mutex<Vec<Opaque<CUevent>>>,
}

pub(super) fn find_device(api: &Api, ordinal: u32) -> Result<CUdevice, Error> {
    let (mut count, mut device) = (0, 0);
    // SAFETY: it writes one integer.
    unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
    if ordinal >= count as u32 {
        return Err(Unavailable::NoDevice { ordinal, count: count as u32 }.into());
    }
    // SAFETY: it writes one integer.
    unsafe { call!(api, cuDeviceGet(&mut device, ordinal as c_int)) }?;
    Ok(device)
}

impl Context {
    pub(super) fn retain(ordinal: u32) -> Result<Arc<Self>, Error> {
        let (api, process) = (Api::get()?, Process::current());
        let (device, mut raw) = (find_device(api, ordinal)?, ptr::null_mut());
        // SAFETY: it writes one pointer.
        unsafe { call!(api, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        Ok(Arc::new(Self { api, device, ordinal, raw: Opaque(raw), process, spare_events: Mutex::default() }))
    }

    /// Runs driver calls with this context current, and in the capture mode in which they disturb no
    /// capture. Calls arrive on any thread, so both are put back afterwards.
    pub(super) fn enter<T>(
        &self,
        calls: impl FnOnce(&Api) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        if !self.process.is_current() {
            return Err(DriverError::lost("CUDA", 3, "a forked child cannot use its parent's context"));
        }
        let api = self.api;
        let (mut mode, mut popped) = (CAPTURE_MODE_RELAXED, ptr::null_mut());
        // SAFETY: `self` holds a reference to the context.
        unsafe { call!(api, cuCtxPushCurrent_v2(self.raw.0)) }?;
        // SAFETY: it reads and writes one integer.
        let result = unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) }.and_then(|()| {
            let result = calls(api);
            // SAFETY: as above.
            insist(|| unsafe { call!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) }).ok();
            result
        });
        // SAFETY: it writes one pointer, and pops what was pushed above.
        insist(|| unsafe { call!(api, cuCtxPopCurrent_v2(&mut popped)) }).ok();
        result
    }

    /// An event that nobody else holds. The context must be current.
    pub(super) fn take_event(&self) -> Result<Opaque<CUevent>, DriverError> {
        if let Some(event) = self.spare_events.lock().pop() {
            return Ok(event);
        }
        let mut event = ptr::null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call!(self.api, cuEventCreate(&mut event, EVENT_DISABLE_TIMING)) }?;
        Ok(Opaque(event))
    }

    /// Recording an event again leaves earlier waits on it as they were, so it may be unfinished.
    pub(super) fn return_event(&self, event: Opaque<CUevent>) {
        if !self.process.is_current() {
            return;
        }
        let mut spare = self.spare_events.lock();
        if spare.len() < SPARE_EVENTS {
            spare.push(event);
        } else {
            self.destroy_event(event);
        }
    }

    fn destroy_event(&self, event: Opaque<CUevent>) {
        // SAFETY: the event is ours, and its one holder has given it up.
        insist(|| self.enter(|api| unsafe { call!(api, cuEventDestroy_v2(event.0)) })).ok();
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process.is_current() {
            std::mem::take(self.spare_events.get_mut())
                .into_iter()
                .for_each(|event| self.destroy_event(event));
            // SAFETY: it gives up the reference that `retain` took.
            insist(|| unsafe { call!(self.api, cuDevicePrimaryCtxRelease_v2(self.device)) }).ok();
        }
    }
}
