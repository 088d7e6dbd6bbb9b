//! The recorder: its rows, its files, and how closely a replay follows the run.

mod fidelity;
mod files;
mod random;
mod ring;
mod rows;

use tempfile::TempDir;
use vmheap::Heap;
use vmheap_trace::{Recorder, Trace};

const MIB: u64 = 1 << 20;

/// A recorder with a folder of its own.
struct Tape {
    recorder: Recorder,
    _folder: TempDir,
}

impl Tape {
    fn start(heap: &Heap) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { recorder: Recorder::start(heap, &folder).unwrap(), _folder: folder }
    }

    fn keep_last(heap: &Heap, events: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { recorder: Recorder::keep_last(heap, &folder, events).unwrap(), _folder: folder }
    }

    fn text(self) -> String {
        std::fs::read_to_string(self.recorder.finish().unwrap()).unwrap()
    }

    fn trace(self) -> Trace {
        let text = self.text();
        Trace::read(text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}"))
    }
}
