//! The planner on books built by hand.

mod best_fit;
mod books;
mod checker;
mod copying;
mod optimum;
