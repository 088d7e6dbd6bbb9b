//! Judges a plan by replaying it on symbolic contents.
//!
//! The checker reads the books once, and from there keeps a model of its own. It shares no logic
//! with planning or with entering steps in the books, so heuristics can change freely.

mod fault;
mod memory;
mod model;
mod ranges;
mod table;

pub use self::fault::{Fault, Rejection};
use self::model::Model;
use crate::permissions::Permissions;
use crate::plan::Plan;
use crate::space::Space;
use crate::units::Bytes;

/// Checks that `plan` is safe in `space`, keeps to `permissions`, and leaves its stream `room` free bytes in a row.
pub fn check(space: &Space, permissions: Permissions, plan: &Plan, room: Bytes) -> Result<(), Rejection> {
    let at = |step| move |fault| Rejection { step, fault };
    let mut model = Model::new(space, permissions, plan).map_err(at(0))?;
    for (number, step) in plan.steps.iter().enumerate() {
        model.step(step).map_err(at(number))?;
    }
    model.conclude(room).map_err(at(plan.steps.len()))
}
