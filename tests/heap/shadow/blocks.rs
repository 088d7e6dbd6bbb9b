//! The steps of a block's life: allocating, lending, pinning and freeing.

use std::ops::Range;

use vmheap::{Fence, SpanState};

use super::history::work;
use super::{Handle, Pin, Shadow, Tenant, Who, counts, stamps};
use crate::support::rounded;

impl Shadow {
    pub(super) fn move_in(&mut self, range: Range<u64>, arrived: Fence) -> usize {
        let stay = self.history.begin(range.clone());
        self.history.note_use(stay, arrived);
        if self.is_host {
            // SAFETY: a block has just come there, so its pool is awake.
            unsafe { stamps::write(range, stay) };
        }
        stay
    }

    /// Returns whether there was room.
    pub(super) fn alloc(&mut self, who: Who, sizes: &[u64], movable: bool) -> bool {
        let (on, before) = (self.on(who), self.heap.work());
        let whole_chunks = sizes.iter().map(|size| size.next_multiple_of(self.setup.chunk)).sum::<u64>();
        let has_room = self.heap.memory_reserved() + whole_chunks <= self.setup.capacity;
        let was_foreseen = on.try_alloc_batch(sizes);
        let handles: Result<Vec<_>, _> = match (sizes, movable || self.setup.all_movable) {
            (&[size], false) => on.alloc(size).map(|block| vec![Handle::Fixed(block)]),
            (&[size], true) => on.alloc_movable(size).map(|block| vec![Handle::Movable(block)]),
            (_, false) => on.alloc_batch(sizes).map(|all| all.into_iter().map(Handle::Fixed).collect()),
            (_, true) => {
                on.alloc_movable_batch(sizes).map(|all| all.into_iter().map(Handle::Movable).collect())
            }
        };
        let spent = self.heap.work().since(&before);
        assert!(!was_foreseen || handles.is_ok() && counts(spent) == [0; 7], "the simulation was wrong");
        assert!(!has_room || handles.is_ok() && spent.stream_waits == 0, "with room, a stream waited");
        self.check_unmappings();
        self.follow_moves(who);
        match handles {
            Ok(handles) => handles.into_iter().zip(sizes).for_each(|(it, &size)| self.adopt(who, it, size)),
            Err(error) => {
                self.justify_failure(who, sizes, error.as_out_of_memory().expect("only memory can run out"));
                assert_eq!(spent.copied_bytes, 0, "a hopeless request moved blocks");
                return false;
            }
        }
        true
    }

    fn adopt(&mut self, who: Who, handle: Handle, size: u64) {
        let stream = self.stream(who.stream);
        let address = match &handle {
            Handle::Fixed(block) => block.address(),
            Handle::Movable(block) => block.pin(stream).unwrap().address(),
        };
        if size == 0 {
            return assert_eq!(address, 0);
        }
        let snapshot = self.heap.snapshot().unwrap();
        let arenas = snapshot.arenas.iter().filter(|arena| arena.pool == self.pools[who.pool].id());
        let span = arenas.flat_map(|arena| &arena.spans).find(|span| span.address == address).unwrap();
        let SpanState::Live { block: number, requested, .. } = span.state else { panic!("{span:?}") };
        assert_eq!((address % 512, requested, span.stream), (0, size, Some(stream.id())));

        let (range, arrived) = (address..address + rounded(size), work(stream));
        let mut earlier = self.history.stays_at(&range);
        if self.is_host {
            // SAFETY: the block has just been allocated there.
            earlier.extend(unsafe { stamps::read(range.clone()) }.into_iter().flatten().map(|it| it.0));
        }
        earlier.into_iter().for_each(|stay| self.history.require_after_stay(&arrived, stay));
        let stay = self.move_in(range, arrived.clone());
        let Who { pool, stream } = who;
        self.blocks.push(Tenant { handle, number, size, pool, stream, stay, arrived, recorded: Vec::new() });
    }

    pub(super) fn take_available(&mut self, who: Who, keep: bool) {
        let available = self.on(who).available().unwrap();
        assert!(!self.alloc(who, &[available + 512], true), "more than the {available} available");
        assert!(self.alloc(who, &[available], true), "not the {available} available");
        if available > 0 && !keep {
            self.free(self.blocks.len() - 1);
        }
    }

    pub(super) fn free(&mut self, index: usize) {
        let tenant = self.blocks.remove(index);
        if !self.pools[tenant.pool].is_asleep() {
            for &stream in tenant.recorded.iter().chain([&tenant.stream]) {
                self.history.note_use(tenant.stay, work(self.stream(stream)));
            }
        }
    }

    pub(super) fn lend(&mut self, index: usize, user: usize, until_freed: bool) {
        let (tenant, stream) = (&self.blocks[index], self.stream(user).clone());
        let Handle::Fixed(block) = &tenant.handle else { return };
        self.history.note_use(tenant.stay, work(&stream));
        if until_freed {
            block.record_stream(&stream).unwrap();
            self.blocks[index].recorded.push(user);
        } else {
            block.finish_on(&stream).unwrap();
        }
    }

    pub(super) fn pin(&mut self, index: usize, stream: usize) {
        let tenant = &self.blocks[index];
        let guard = match &tenant.handle {
            Handle::Fixed(block) => block.pin(self.stream(stream)).unwrap(),
            Handle::Movable(block) => block.pin(self.stream(stream)).unwrap(),
        };
        assert_eq!(guard.address(), self.history.range(tenant.stay).start);
        let used = work(self.stream(stream));
        self.history.require_after(&used, &tenant.arrived);
        self.history.note_use(tenant.stay, used);
        self.pins.push(Pin { guard, stream, pool: tenant.pool, stay: tenant.stay });
        if self.setup.all_movable {
            self.unpin(0);
        }
    }

    pub(super) fn unpin(&mut self, index: usize) {
        let pin = self.pins.remove(index);
        self.history.note_use(pin.stay, work(self.stream(pin.stream)));
        drop(pin.guard);
    }
}
