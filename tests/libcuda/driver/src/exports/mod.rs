//! The C ABI. Every function trusts its pointer arguments, as the real driver does.
#![allow(non_snake_case)]

mod calls;
mod controls;
