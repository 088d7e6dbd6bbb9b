//! The random program's captures and replays.

use std::rc::Rc;

use strict_gpu::CaptureMode;
use vmheap::{Block, Capture, Pool, Sleep, Stream};

use super::blocks::Held;
use super::{Program, attempt, insist};
use crate::rig::{Captured, Kernels, raw};

/// A block that a graph writes.
struct Output {
    block: Block,
    seed: u32,
    writer: Stream,
}

pub(super) struct Replayable {
    captured: Captured,
    pool: Pool,
    outputs: Vec<Output>,
}

impl Program<'_> {
    /// Captures work on two streams, while the others go on as usual.
    pub(super) fn capture(&mut self) {
        let first = self.random.usize(..2);
        let lanes = [first, 1 - first].map(|at| self.lanes[at].clone());
        let [origin, fork] = lanes.each_ref().map(|lane| lane.stream.clone());
        let pool = self.graph_pools.get(self.random.usize(..3)).cloned().unwrap_or(self.heap.default_pool());
        self.await_all_witnesses();
        self.repay_where(|lane| lanes.iter().any(|it| Rc::ptr_eq(it, lane)));
        let Some(capture) = attempt(pool.begin_capture(&origin)) else { return };
        lanes.iter().for_each(|lane| lane.is_open.set(false));
        let mode =
            [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed][self.random.usize(..3)];
        self.gpu.begin_capture(raw(&origin), mode);
        self.gpu.order(raw(&origin), raw(&fork));

        let mut outputs = Vec::new();
        for _ in 0..self.random.u8(..40) {
            let stream = if self.random.bool() { &origin } else { &fork };
            match self.random.u8(..10) {
                0..3 => outputs.extend(self.write_in_capture(stream)),
                3..6 => self.read_in_capture(stream, &mut outputs),
                6 => self.read_outsider(stream, &capture),
                _ => self.ordinary_step(),
            }
        }

        self.gpu.order(raw(&fork), raw(&origin));
        let executable = self.gpu.end_capture(raw(&origin)).expect("the capture is still valid");
        let captured = Captured { executable, graph: capture.end() };
        // A graph takes the place of work on the streams that it was captured on.
        for lane in &lanes {
            lane.is_open.set(true);
            self.gpu.order(raw(&lane.stream), self.launcher);
        }
        self.graphs.push(Replayable { captured, pool, outputs });
        self.replay();
    }

    fn write_in_capture(&mut self, stream: &Stream) -> Option<Output> {
        let (size, seed) = (self.size().div_ceil(8) * 4, self.random.u32(..));
        let block = attempt(self.heap.on(stream).alloc(size))?;
        self.gpu.stamp(stream, &block, seed);
        Some(Output { block, seed, writer: stream.clone() })
    }

    fn read_in_capture(&mut self, stream: &Stream, outputs: &mut Vec<Output>) {
        let Some(at) = self.random.choice(0..outputs.len()) else { return };
        let Output { block, seed, writer } = &outputs[at];
        match self.random.u8(..3) {
            _ if writer == stream => self.gpu.verify(stream, block, *seed),
            0 => drop(attempt(block.pin(stream)).map(|pinned| self.gpu.verify(stream, &pinned, *seed))),
            choice => {
                self.gpu.order(raw(writer), raw(stream));
                self.gpu.verify(stream, block, *seed);
                if choice == 1 { block.record_stream(stream) } else { block.finish_on(stream) }.unwrap();
            }
        }
        if self.random.u8(..4) > 0 {
            outputs.swap_remove(at);
        }
    }

    /// Has the graph read a persistent buffer, which the program is then free to drop.
    fn read_outsider(&mut self, stream: &Stream, capture: &Capture) {
        let Some(item) = self.pick().map(|at| &self.items[at]).filter(|item| !item.in_pool) else { return };
        let is_ordered = item.writer.stream == *stream || self.is_alone;
        match &item.held {
            Held::Fixed(block) if item.writer.stream == *stream && self.random.bool() => {
                capture.keep(block).unwrap();
                self.gpu.verify(stream, block, item.seed);
            }
            _ if is_ordered => drop(item.pin(stream).map(|it| self.gpu.verify(stream, &it, item.seed))),
            _ => {}
        }
    }

    pub(super) fn replay(&mut self) {
        let Some(graph) = self.random.choice(&mut self.graphs) else { return };
        if attempt(graph.pool.wake()).is_none() && graph.pool.is_asleep() {
            return;
        }
        self.gpu.launch(graph.captured.executable, self.launcher);
        for Output { block, seed, .. } in &graph.outputs {
            self.gpu.check(self.launcher, block.address(), block.size(), *seed);
        }
        if self.random.bool() {
            graph.outputs.pop();
        }
        if self.graphs.len() > 3 {
            self.drop_graph();
        }
    }

    pub(super) fn drop_graph(&mut self) {
        let Some(at) = self.random.choice(0..self.graphs.len()) else { return };
        let Replayable { captured, outputs, .. } = self.graphs.swap_remove(at);
        self.gpu.destroy_graph(captured.executable);
        if self.random.bool() {
            drop(outputs);
        }
        drop(captured.graph);
    }

    /// Puts a pool of graphs to sleep, or leaves it to them.
    pub(super) fn doze_graph_pool(&mut self) {
        let pool = &mut self.graph_pools[self.random.usize(..2)];
        match self.random.u8(..4) {
            0 => *pool = insist(|| self.heap.new_pool()),
            _ if pool.is_asleep() => drop(attempt(pool.wake())),
            _ => drop(attempt(pool.sleep(Sleep::DiscardContents))),
        }
    }
}
