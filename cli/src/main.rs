//! The `vmheap` command.

fn main() {}
