//! The test's controls. `strict_cuda.h` declares and documents them.

use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{Handle, Ptr};
use crate::driver::{Driver, Needs};
use crate::entry;
use crate::memory::{Accessor, Words};
use crate::status::{Code, require};
use crate::work::{Span, Work};

macro_rules! controls {
    ($driver:ident; $($name:ident $arguments:tt $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $arguments -> Code {
            entry::control(stringify!($name), |$driver| $body)
        }
    )*};
}

controls! { d;
    strict_cuda_reset() {
        require!(d.blocked_threads == 0, "a thread is still waiting in the driver");
        *d = Driver::new();
        Ok(())
    }
    strict_cuda_set(name: Ptr<c_char>, value: Ptr<c_char>) { d.set(&name.text()?, &value.text()?) }
    strict_cuda_get(name: Ptr<c_char>, out: Ptr<u64>) { out.set(d.get(&name.text()?)?) }
    strict_cuda_calls(filter: Ptr<c_char>, out: Ptr<u64>) { out.set(d.calls.count(&filter.text()?)) }
    strict_cuda_take_violation(out: Ptr<c_char>, capacity: usize) {
        let oldest = if d.violations.is_empty() { String::new() } else { d.violations.remove(0) };
        out.set_text(&oldest, capacity)
    }
    strict_cuda_leaks(out: Ptr<c_char>, capacity: usize) { out.set_text(&d.leaks(), capacity) }

    strict_cuda_stall(stream: Handle) { d.stall(stream) }
    strict_cuda_resume(stream: Handle) { d.resume(stream) }
    strict_cuda_resume_all() {
        d.progress.resume(None);
        Ok(())
    }
    strict_cuda_finish(stream: Handle) {
        let work = d.stream(stream)?.work.clone();
        d.progress.finish(&work);
        Ok(())
    }
    strict_cuda_finish_all() {
        d.finish_all();
        Ok(())
    }

    strict_cuda_launch_noop(stream: Handle) { d.admit(Needs::Health).and_then(|()| d.submit(stream, Work::Nothing)) }
    strict_cuda_access(stream: Handle, address: u64, len: u64, writes: i32) {
        d.admit(Needs::Health)?;
        d.submit(stream, Work::Declared { span: Span { address, len }, writes: writes != 0 })
    }
    strict_cuda_fill(stream: Handle, address: u64, len: u64, first: u32, step: u32) {
        d.admit(Needs::Health)?;
        d.submit(stream, Work::Fill { to: Span { address, len }, words: Words { first, step }, by_kernel: true })
    }
    strict_cuda_expect(stream: Handle, address: u64, len: u64, first: u32, step: u32) {
        d.admit(Needs::Health)?;
        d.submit(stream, Work::Check { from: Span { address, len }, words: Words { first, step }, tally: None })
    }

    strict_cuda_peek(out: Ptr<u8>, address: u64, len: u64) {
        let bytes = d.memory.translate(Span { address, len }, false, Accessor::Owner)?;
        out.copy_from(&d.memory.contents.read(&bytes))
    }
    strict_cuda_materialize(address: u64, len: u64) {
        let bytes = d.memory.translate(Span { address, len }, false, Accessor::Owner)?;
        d.memory.contents.materialize(&bytes);
        Ok(())
    }
    strict_cuda_physical(address: u64, out: Ptr<u64>) {
        let bytes = d.memory.translate(Span { address, len: 1 }, false, Accessor::Owner);
        out.set(bytes.ok().and_then(|bytes| bytes.first().map(|byte| byte.start + 1)).unwrap_or(0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn strict_cuda_quiet(quiet: i32) -> i32 {
    entry::QUIET.replace(quiet != 0).into()
}

#[unsafe(no_mangle)]
extern "C" fn strict_cuda_calls_after_fork() -> u64 {
    entry::CALLS_AFTER_FORK.load(Relaxed)
}
