//! Whether any work can still be using a movable block that is not pinned.
//!
//! A move normally waits for all that the block's stream has queued, which is the stream's open epoch. That takes a fence,
//! and the driver may have none to give, as for the whole device before CUDA 12.5. A wait on the host cannot stand in for
//! it, because another epoch is open by the time that the wait is over.
//!
//! But the program learns a movable block's address only from a pin or a registration. So if the whole device has been idle
//! since the last of those ended, the open epoch has no work on any such block, and a move need not wait for it.

use vmheap_planner::{BlockFlags, BlockId, Space, State};

/// How many pins of movable blocks have ended. A registration counts as a pin here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PinCount(u64);

#[derive(Debug, Default)]
pub(super) struct EndedPins {
    count: PinCount,
    /// What the count was when the operation that holds the lock began to wait for the device, if it has just done so.
    before_device_wait: Option<PinCount>,
}

impl EndedPins {
    /// A pin of `block` is about to end. It counts only if the block is live and movable. Otherwise a thread that kept
    /// pinning fixed blocks would make another thread's move wait for the device again and again.
    pub(super) fn add(&mut self, block: BlockId, space: &Space) {
        if matches!(space.block(block).state, State::Live { flags, .. } if flags.contains(BlockFlags::MOVABLE))
        {
            self.add_for_any_block();
        }
    }

    /// For the registration of a range, in which any block may have been.
    pub(super) fn add_for_any_block(&mut self) {
        self.count.0 += 1;
    }

    pub(super) fn so_far(&self) -> PinCount {
        self.count
    }

    /// The device has been idle, in a wait that began at the count `before`.
    pub(super) fn end_device_wait(&mut self, before: PinCount) {
        self.before_device_wait = Some(before);
    }

    /// Call it before letting go of the lock, so that other operations plan as they would have without that wait.
    pub(super) fn forget_idle_device(&mut self) {
        self.before_device_wait = None;
    }

    /// Whether the work of all of them is known to have finished.
    pub(super) fn have_finished(&self) -> bool {
        self.before_device_wait == Some(self.count)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Config, Heap};

    #[test]
    fn a_pin_or_a_registration_that_ends_during_the_wait_spoils_what_it_shows() {
        let heap = Heap::sim(Config::default()).unwrap();
        let block = heap.alloc_movable(512).unwrap();
        let are_finished_after = |during_the_wait: &dyn Fn()| {
            let before = heap.engine.inspect(|state| state.ended_pins.so_far()).unwrap();
            during_the_wait();
            let answer = heap.engine.conclude(|state| {
                state.ended_pins.end_device_wait(before);
                Ok(state.ended_pins.have_finished())
            });
            assert!(!heap.engine.inspect(|state| state.ended_pins.have_finished()).unwrap());
            answer.unwrap()
        };
        let fixed = heap.alloc(512).unwrap();
        assert!(are_finished_after(&|| drop((
            fixed.pin(heap.default_stream()).unwrap(),
            fixed.register().unwrap()
        ))));
        assert!(!are_finished_after(&|| drop(block.pin(heap.default_stream()).unwrap())));
        assert!(!are_finished_after(&|| drop(block.register().unwrap())));
    }
}
