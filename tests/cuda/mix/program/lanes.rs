//! The random program's streams, of every kind, and how each ends.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use strict_gpu::Gpu;
use vmheap::Stream;

use super::{Program, insist};
use crate::rig::raw;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Owned,
    /// Retired and destroyed with its blocks still live.
    Adopted,
    /// Destroyed as soon as its last block is freed.
    Eager,
    PerThread,
}

/// A stream, and what the program knows of it.
pub(super) struct Lane {
    pub(super) stream: Stream,
    kind: Kind,
    /// It is neither gone nor being captured.
    pub(super) is_open: Cell<bool>,
    /// Streams that used its freed blocks without saying so. As FSDP2 does, it waits for them before it
    /// allocates again.
    pub(super) witnesses: RefCell<Vec<Stream>>,
}

impl Lane {
    pub(super) fn new(gpu: &Gpu, kind: Kind) -> Rc<Self> {
        let handle = matches!(kind, Kind::Adopted | Kind::Eager).then(|| gpu.stream().as_ptr());
        let stream = insist(|| match (kind, handle) {
            // SAFETY: `replace_lane` retires it before destroying it.
            (Kind::Adopted, Some(handle)) => unsafe { Stream::from_raw(0, handle) },
            // SAFETY: `replace_lane` frees its blocks before destroying it.
            (Kind::Eager, Some(handle)) => unsafe { Stream::from_raw_eager(0, handle) },
            (Kind::PerThread, _) => Stream::cuda_per_thread(0),
            _ => Stream::cuda(0),
        });
        Self::of(stream, kind)
    }

    pub(super) fn of(stream: Stream, kind: Kind) -> Rc<Self> {
        Rc::new(Self { stream, kind, is_open: true.into(), witnesses: RefCell::default() })
    }

    pub(super) fn await_witnesses(&self, gpu: &Gpu) {
        self.witnesses.take().iter().for_each(|witness| gpu.order(raw(witness), raw(&self.stream)));
    }
}

impl Program<'_> {
    pub(super) fn open_lane(&mut self) -> Rc<Lane> {
        let open: Vec<_> = self.lanes.iter().filter(|lane| lane.is_open.get()).collect();
        open[self.random.usize(..open.len())].clone()
    }

    pub(super) fn await_all_witnesses(&self) {
        self.lanes.iter().for_each(|lane| lane.await_witnesses(self.gpu));
    }

    /// Ends a stream's life as early as its kind allows, and makes another of that kind.
    pub(super) fn replace_lane(&mut self) {
        let at = self.random.usize(1..4);
        let old = self.lanes[at].clone();
        self.await_all_witnesses();
        self.repay_where(|lane| Rc::ptr_eq(lane, &old));
        old.is_open.set(false);
        match old.kind {
            Kind::Adopted => insist(|| old.stream.retire()),
            Kind::Eager => self.items.retain(|item| !item.has_been_on(&old)),
            Kind::Owned | Kind::PerThread => {}
        }
        // The successor comes first, so that the old handle is dead rather than recycled.
        self.lanes[at] = Lane::new(self.gpu, old.kind);
        if old.kind != Kind::Owned {
            self.gpu.destroy_stream(raw(&old.stream));
        }
    }
}
