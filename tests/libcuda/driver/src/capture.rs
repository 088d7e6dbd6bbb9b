//! Stream capture: its modes, the streams that join it, and what invalidates it.

use crate::abi::Handle;
use crate::clock::Clock;
use crate::context::ThreadId;
use crate::driver::Driver;
use crate::graph::{Graph, Node};
use crate::status::{Result, refuse, violation};
use crate::stream::{Kind, Stream};
use crate::work::Work;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub fn from_raw(mode: u32) -> Result<Self> {
        Ok(match mode {
            0 => Self::Global,
            1 => Self::ThreadLocal,
            2 => Self::Relaxed,
            _ => violation!(INVALID_VALUE, "{mode} is not a capture mode"),
        })
    }
}

pub struct Capture {
    pub origin: Handle,
    pub invalidated: bool,
    graph: Handle,
    mode: Mode,
    thread: ThreadId,
    /// A member's lane is its place here.
    members: Vec<Handle>,
}

/// A stream's part in a capture.
pub struct Member {
    pub capture: u64,
    lane: usize,
    /// The nodes that its next one depends on.
    pub nodes: Clock,
}

/// What `cuStreamGetCaptureInfo` tells.
#[derive(Default)]
pub struct Info {
    pub status: u32,
    pub id: u64,
    pub graph: Handle,
}

impl Driver {
    pub fn invalidate(&mut self, capture: u64) {
        self.captures.entry(capture).and_modify(|capture| capture.invalidated = true);
    }

    /// Invalidates the stream's capture, and says whether it has one.
    pub fn invalidate_capture_on(&mut self, stream: Handle) -> Result<bool> {
        let capture = self.streams.get(stream)?.capture.as_ref().map(|member| member.capture);
        Ok(capture.map(|capture| self.invalidate(capture)).is_some())
    }

    fn captures_of(&self, involves: impl Fn(&Stream) -> bool) -> Vec<u64> {
        let involved = |&member: &Handle| self.streams.get(member).is_ok_and(&involves);
        self.captures
            .iter()
            .filter(|(_, capture)| capture.members.iter().any(involved))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Invalidates the captures with such a stream, and says whether there were any.
    pub fn invalidate_captures_of(&mut self, involves: impl Fn(&Stream) -> bool) -> bool {
        let captures = self.captures_of(involves);
        captures.iter().for_each(|&capture| self.invalidate(capture));
        !captures.is_empty()
    }

    /// Judges a "potentially unsafe" call by the calling thread's mode.
    pub fn check_capture_modes(&mut self) -> Result {
        let mode = self.thread().capture_mode;
        if mode == Mode::Relaxed || self.call.quiet {
            return Ok(());
        }
        let mut harmed = None;
        for capture in self.captures.values_mut() {
            let own = capture.thread == self.call.thread;
            if (own && capture.mode != Mode::Relaxed)
                || (mode == Mode::Global && capture.mode == Mode::Global)
            {
                capture.invalidated = true;
                harmed = Some((if own { "its own" } else { "another thread's" }, capture.mode));
            }
        }
        match harmed {
            Some((whose, begun)) => violation!(
                STREAM_CAPTURE_UNSUPPORTED,
                "a thread in {mode:?} mode makes a potentially unsafe call during {whose} {begun:?} capture"
            ),
            None => Ok(()),
        }
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: Mode) -> Result {
        let origin = self.resolve(stream)?;
        match self.streams[origin] {
            Stream { kind: Kind::Legacy, .. } => {
                violation!(STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture")
            }
            Stream { capture: Some(_), .. } => {
                violation!(ILLEGAL_STATE, "stream {origin:#x} is already capturing")
            }
            _ => {}
        }
        let (id, graph, thread) = (self.unique_id(), self.graphs.insert(Graph::default()), self.call.thread);
        self.captures
            .insert(id, Capture { origin, invalidated: false, graph, mode, thread, members: vec![origin] });
        self.streams[origin].capture = Some(Member { capture: id, lane: 0, nodes: Clock::default() });
        Ok(())
    }

    /// Makes `stream` wait for nodes of a capture, which draws it in.
    pub fn join_capture(&mut self, stream: Handle, id: u64, nodes: &Clock) -> Result {
        let Some(capture) = self.captures.get_mut(&id) else {
            self.invalidate_capture_on(stream)?;
            violation!(CAPTURED_EVENT, "the event was last recorded inside a capture that has ended");
        };
        match &mut self.streams[stream] {
            Stream { kind: Kind::Legacy, .. } => {
                capture.invalidated = true;
                violation!(STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
            }
            Stream { capture: Some(member), .. } if member.capture == id => member.nodes.join(nodes),
            Stream { capture: Some(_), .. } => {
                capture.invalidated = true;
                self.invalidate_capture_on(stream)?;
                violation!(STREAM_CAPTURE_MERGE, "a capturing stream waits for an event of another capture");
            }
            Stream { capture: place @ None, .. } => {
                let mut member = Member { capture: id, lane: capture.members.len(), nodes: nodes.clone() };
                // Joining counts as a node, so that even a stream with no work must be joined back.
                member.nodes.advance(member.lane);
                capture.members.push(stream);
                *place = Some(member);
            }
        }
        Ok(())
    }

    /// Adds `work` to the stream's capture, or gives it back if there is none.
    pub fn try_capture(&mut self, stream: Handle, work: Work) -> Result<Option<Work>> {
        let Some(member) = &mut self.streams[stream].capture else { return Ok(Some(work)) };
        let tick = member.nodes.advance(member.lane);
        let node = Node { work, stream, tick, follows: member.nodes.clone() };
        self.graphs.get_mut(self.captures[&member.capture].graph)?.nodes.push(node);
        Ok(None)
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.resolve(stream)?;
        let id = self.streams[stream].capture.as_ref().map(|member| member.capture);
        let Some((id, capture)) = id.and_then(|id| Some((id, self.captures.remove(&id)?))) else {
            violation!(ILLEGAL_STATE, "stream {stream:#x} is not capturing");
        };
        if capture.origin != stream {
            self.captures.insert(id, Capture { invalidated: true, ..capture });
            violation!(STREAM_CAPTURE_UNMATCHED, "the capture did not begin on stream {stream:#x}");
        }
        let leave = |&member: &Handle| self.streams.get_mut(member).ok()?.capture.take();
        let members: Vec<_> = capture.members.iter().filter_map(leave).collect();
        let verdict = capture.verdict(self.call.thread, &members);
        if verdict.is_err() {
            self.destroy_graph(capture.graph)?;
        }
        verdict
    }

    pub fn capture_info(&mut self, stream: Handle) -> Result<Info> {
        let stream = self.resolve(stream)?;
        let Stream { device, kind, ref capture, .. } = self.streams[stream];
        if kind == Kind::Legacy && !self.captures_of(|other| other.blocks_legacy_of(device)).is_empty() {
            refuse!(STREAM_CAPTURE_IMPLICIT);
        }
        let Some(member) = capture else { return Ok(Info::default()) };
        Ok(match self.captures.get(&member.capture) {
            Some(&Capture { invalidated: false, graph, .. }) => Info { status: 1, id: member.capture, graph },
            _ => Info { status: 2, ..Info::default() },
        })
    }
}

impl Capture {
    /// The graph, if the capture may end like this. The origin is the first of `members`.
    fn verdict(&self, thread: ThreadId, members: &[Member]) -> Result<Handle> {
        if self.mode != Mode::Relaxed && thread != self.thread {
            violation!(STREAM_CAPTURE_WRONG_THREAD, "a {:?} capture must end on its own thread", self.mode);
        }
        if self.invalidated {
            refuse!(STREAM_CAPTURE_INVALIDATED);
        }
        if let Some(stray) = members.iter().find(|member| !members[0].nodes.covers(&member.nodes)) {
            violation!(STREAM_CAPTURE_UNJOINED, "stream {:#x} was not joined back", self.members[stray.lane]);
        }
        Ok(self.graph)
    }
}
