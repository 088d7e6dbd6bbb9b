//! A strict stand-in for the CUDA driver, backed by host memory. `../README.md` lists its rules and controls.
//!
//! Work takes effect when it is queued, since the order of submission is one that the streams allow. Whether
//! any other order could have given another result is judged by vector clocks, and *completion* is mere
//! bookkeeping that lags as far as the rules permit.
//!
//! A call passes through `exports` (the C ABI) and `entry` (lock, waiting, fork, exit) to `Driver`, which holds all
//! state and has its methods in the module of each topic. `races`, `progress` and `clock` know nothing of it.

mod abi;
mod callbacks;
mod capture;
mod clock;
mod context;
mod driver;
mod entry;
mod event;
mod exports;
mod faults;
mod graph;
mod handles;
mod kernels;
mod memory;
mod progress;
mod races;
mod settings;
mod status;
mod stream;
mod work;
