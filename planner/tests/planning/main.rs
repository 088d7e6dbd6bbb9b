//! The planner on books built by hand.

mod answers;
mod best_fit;
mod bookkeeping;
mod books;
mod checker;
mod copying;
mod optimum;
mod program;
mod stale;
mod workloads;
