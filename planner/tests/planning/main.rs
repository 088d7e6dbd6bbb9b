//! The planner on books built by hand.

mod answers;
mod best_fit;
mod bookkeeping;
mod books;
mod checker;
mod copying;
mod gathering;
mod optimum;
mod policy;
mod program;
mod ranges;
mod releasing;
mod routes;
mod scaling;
mod stale;
mod workloads;
