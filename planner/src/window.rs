//! Growing and remapping: completing a window of addresses from whole chunks.

mod back;
mod choose;
mod roles;
mod supply;
mod survey;

pub(crate) use self::choose::Window;
pub(crate) use self::supply::{Evict, Supply};
pub(crate) use self::survey::{Depth, Survey};
