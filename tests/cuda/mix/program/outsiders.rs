//! Those who reach the random program's blocks from outside the heap: a network card, and an importer.
//!
//! Each keeps its block past frees, compactions, trims and attempts to sleep, and checks it when it lets go.

use vmheap::{Imported, Registration};

use super::blocks::Held;
use super::{Program, attempt};
use crate::registration::physical_chunks;
use crate::rig::{Memory, raw};

const MOST_OUTSIDERS: usize = 3;

enum Access {
    /// With the physical memory that it found.
    Registered(Registration, Vec<u64>),
    Imported(Imported),
}

pub(super) struct Outsider {
    access: Access,
    seed: u32,
}

impl Program<'_> {
    pub(super) fn admit_or_dismiss_outsider(&mut self) {
        if self.random.usize(..MOST_OUTSIDERS) < self.outsiders.len() {
            self.dismiss_outsider();
        } else if let Some(outsider) = self.admit_outsider() {
            self.outsiders.push(outsider);
        }
    }

    fn admit_outsider(&mut self) -> Option<Outsider> {
        let item = self.pick().map(|at| &self.items[at]).filter(|item| item.writer.is_open.get())?;
        let access = if self.random.bool() {
            let registration = attempt(match &item.held {
                Held::Fixed(block) => {
                    self.gpu.order(raw(&item.writer.stream), self.outside);
                    block.register()
                }
                Held::Movable(block) => block.register(),
            })?;
            let physical = physical_chunks(self.gpu, &registration);
            Access::Registered(registration, physical)
        } else {
            let handle = attempt(match &item.held {
                Held::Fixed(block) => block.export(),
                Held::Movable(block) => block.export(),
            })?;
            Access::Imported(attempt(self.heap.import(&handle))?)
        };
        Some(Outsider { access, seed: item.seed })
    }

    pub(super) fn dismiss_outsider(&mut self) {
        let Some(at) = self.random.choice(0..self.outsiders.len()) else { return };
        let Outsider { access, seed } = self.outsiders.swap_remove(at);
        let (address, size) = match &access {
            Access::Registered(registration, _) => registration.range(),
            Access::Imported(imported) => imported.range(),
        };
        self.gpu.check(self.outside, address, size, seed);
        // Closing an import waits for the device by itself.
        if let Access::Registered(registration, physical) = &access {
            assert_eq!(&physical_chunks(self.gpu, registration), physical);
            self.gpu.synchronize(self.outside);
        }
    }
}
