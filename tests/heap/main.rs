//! The heap through its public API, on the host and sim drivers.

mod promises;
mod shadow;
mod support;
