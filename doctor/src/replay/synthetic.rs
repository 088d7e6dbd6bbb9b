//! A made-up training run, so that the doctor needs no file.

use std::error::Error;

use vmheap_trace::{Entry, RowWriter, Trace};

const LAYERS: u64 = 16;
/// Each step's sequence length, in sixteenths of the longest. Lengths that rise by fits leave holes that are
/// just too small, which is what fragments a real run.
const LENGTHS: [u64; 12] = [7, 9, 5, 11, 8, 12, 6, 14, 10, 16, 4, 15];
const SIDE_STREAM: u64 = 1;

#[derive(Default)]
struct Script {
    entries: Vec<Entry>,
    blocks: u64,
}

impl Script {
    fn alloc(&mut self, bytes: u64, stream: u64) -> u64 {
        self.blocks += 1;
        self.entries.push(Entry::alloc(self.blocks, bytes.next_multiple_of(4), stream));
        self.blocks
    }

    fn free(&mut self, block: u64) {
        self.entries.push(Entry::Free { block });
    }

    fn use_on(&mut self, block: u64, stream: u64) {
        self.entries.push(Entry::Use { block, stream });
    }
}

/// Weights, activations that vary in length, temporaries, and gradients that a second stream reads. Its peak
/// is a little under `budget` bytes.
pub fn trace(budget: u64) -> Result<Trace, Box<dyn Error>> {
    let unit = budget / (LAYERS * 8);
    let mut script = Script::default();
    for layer in 0..LAYERS {
        script.alloc(unit + layer * 4096, 0);
        script.alloc(4096, 0);
    }
    let mut logs = Vec::new();
    for length in LENGTHS {
        let width = unit * length / 16;
        let input = script.alloc(width / 8, SIDE_STREAM);
        script.use_on(input, 0);
        let mut saved = vec![[input, script.alloc(512, 0), script.alloc(512, 0)]];
        for _ in 0..LAYERS {
            let scratch = script.alloc(3 * width * length / 16, 0);
            saved.push([script.alloc(width, 0), script.alloc(4 * width, 0), script.alloc(length * 1000, 0)]);
            script.free(scratch);
        }
        // A result that outlives its step splits the space that the activations leave.
        logs.push(script.alloc(width / 4, 0));
        for activations in saved.into_iter().rev() {
            let gradient = script.alloc(unit, 0);
            script.use_on(gradient, SIDE_STREAM);
            activations.into_iter().chain([gradient]).for_each(|id| script.free(id));
        }
        if logs.len() > 3 {
            script.free(logs.remove(0));
        }
        script.entries.push(Entry::Step);
    }
    let mut csv = RowWriter::new(Vec::new())?;
    script.entries.into_iter().try_for_each(|entry| csv.write(entry))?;
    Ok(Trace::read(csv.into_inner().as_slice())?)
}
