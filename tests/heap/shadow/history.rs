//! Promise 2: who used which memory, and what must therefore finish before what.

use std::ops::Range;

use vmheap::{Fence, Stream};

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn is_complete(fence: &Fence) -> bool {
    fence.is_complete().unwrap()
}

/// Queues work, which completes only when something waits for it.
pub fn work(stream: &Stream) -> Fence {
    stream.model_work();
    stream.fence().unwrap()
}

/// One block's time at one address.
struct Stay {
    range: Range<u64>,
    uses: Vec<Fence>,
}

#[derive(Default)]
pub struct History {
    stays: Vec<Stay>,
    /// The first must not complete before the second.
    orders: Vec<(Fence, Fence)>,
}

impl History {
    /// Begins a stay and returns its number.
    pub fn begin(&mut self, range: Range<u64>) -> usize {
        self.stays.push(Stay { range, uses: Vec::new() });
        self.stays.len() - 1
    }

    pub fn range(&self, stay: usize) -> Range<u64> {
        self.stays[stay].range.clone()
    }

    pub fn note_use(&mut self, stay: usize, work: Fence) {
        self.stays[stay].uses.push(work);
    }

    pub fn stays_at(&self, range: &Range<u64>) -> Vec<usize> {
        (0..self.stays.len()).filter(|&stay| overlap(&self.stays[stay].range, range)).collect()
    }

    pub fn is_finished(&self, stay: usize) -> bool {
        self.stays[stay].uses.iter().all(is_complete)
    }

    pub fn require_after(&mut self, later: &Fence, earlier: &Fence) {
        self.orders.push((later.clone(), earlier.clone()));
    }

    pub fn require_after_stay(&mut self, later: &Fence, stay: usize) {
        self.orders.extend(self.stays[stay].uses.iter().map(|earlier| (later.clone(), earlier.clone())));
    }

    /// A modelled stream completes no more than it must, so a missing wait shows as soon as the later
    /// work is synchronised.
    pub fn check(&mut self) {
        self.orders.retain(|(_, earlier)| !is_complete(earlier));
        assert!(!self.orders.iter().any(|(later, _)| is_complete(later)), "work overtook an earlier use");
    }
}
