//! Copies between a block and the host.
//!
//! The copy runs without the lock, on the block's own stream. Meanwhile the block is pinned, so that it neither moves
//! nor goes to sleep, and captures are held off, since a stream that is being captured cannot be waited for.
//! If the block's stream is transient, its handle may be gone. The host then waits for the whole device, and the copy runs
//! on the heap's default stream.

use vmheap_planner::BlockId;

use super::Engine;
use super::wait::Wait;
use crate::driver::{Address, Queue};
use crate::error::{Error, Result};
use crate::stream::Stream;

/// Copies bytes from `offset` in a live block to the host.
pub(crate) fn read(engine: &Engine, block: BlockId, offset: u64, into: &mut [u8]) -> Result<()> {
    // SAFETY: the range is within a pinned block. The caller has borrowed the block, so nobody is in `write`.
    transfer(engine, block, offset, into.len(), |address, queue| unsafe {
        engine.driver.read(address, into, queue)
    })
}

/// Copies bytes from the host to `offset` in a live block.
///
/// # Safety
/// No other thread reads or writes the block meanwhile.
pub(crate) unsafe fn write(engine: &Engine, block: BlockId, offset: u64, bytes: &[u8]) -> Result<()> {
    // SAFETY: the range is within a pinned block, and the caller vouches for other threads.
    transfer(engine, block, offset, bytes.len(), |address, queue| unsafe {
        engine.driver.write(address, bytes, queue)
    })
}

/// Calls `copy` with the address of `length` bytes at `offset`, which stay mapped until it returns.
fn transfer(
    engine: &Engine,
    block: BlockId,
    offset: u64,
    length: usize,
    copy: impl FnOnce(Address, &Queue) -> Result<()>,
) -> Result<()> {
    let (address, stream) = engine.run(|state| {
        state.pools.ensure_usable(block.arena.pool(), &state.space)?;
        let size = state.space.block(block).size;
        assert!(
            offset.checked_add(length as u64).is_some_and(|end| end <= size),
            "a transfer is within its block"
        );
        let stream = state.fences.stream(state.space.born(block).expect("the block is live").stream).clone();
        // A thread that has announced a capture may begin the driver's at any moment.
        let capture = state.captures.known_capture_of(&stream);
        if stream.ordinal().is_some() && capture.is_some_and(|capture| !capture.is_of_this_thread()) {
            return Err(Error::CaptureOpen(
                "copy to or from a block of a stream that another thread captures",
            )
            .into());
        }
        if stream.is_transient() && state.is_capturing() {
            return Err(
                Error::CaptureOpen("copy to or from a block whose stream may have been destroyed").into()
            );
        }
        state.space.set_pinned(block, true);
        state.captures.hold_off();
        Ok((state.address_of(block) + offset, stream))
    })?;
    let copy_on = |stream: &Stream| stream.while_alive(|queue| copy(address, queue));
    let copied = if stream.is_transient() {
        engine.wait_once(|_| Wait::Device).and_then(|()| copy_on(&engine.default_stream))
    } else {
        copy_on(&stream)
    };
    engine.conclude(|state| {
        state.captures.stop_holding_off();
        state.space.set_pinned(block, false);
        copied
    })
}
