//! Captured graphs and their replay.

use std::sync::Arc;

use crate::abi::Handle;
use crate::clock::{Clock, Tick};
use crate::driver::Driver;
use crate::races::History;
use crate::status::{Result, violation};
use crate::work::Work;

#[derive(Clone)]
pub struct Node {
    pub work: Work,
    /// The stream that it was captured from.
    pub stream: Handle,
    /// Its place and its dependencies, in the lanes of the capture.
    pub tick: Tick,
    pub follows: Clock,
}

#[derive(Default)]
pub struct Graph {
    /// In the order of capture.
    pub nodes: Vec<Node>,
    /// One entry for each reference that it holds.
    pub user_objects: Vec<Handle>,
}

pub struct Executable {
    nodes: Arc<[Node]>,
    user_objects: Vec<Handle>,
    launches: Clock,
}

impl Driver {
    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        let objects = self.graphs.remove(graph)?.user_objects;
        objects.into_iter().try_for_each(|object| self.release_user_object(object, 1, &Clock::default()))
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let Graph { nodes, user_objects } = self.graphs.get(graph)?;
        for &object in user_objects {
            self.user_objects.get_mut(object)?.references += 1;
        }
        let (nodes, user_objects) = (nodes[..].into(), user_objects.clone());
        Ok(self.executables.insert(Executable { nodes, user_objects, launches: Clock::default() }))
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Result {
        let Executable { user_objects, launches, .. } = self.executables.remove(executable)?;
        user_objects.into_iter().try_for_each(|object| self.release_user_object(object, 1, &launches))
    }

    /// To other work a launch is one stretch of its stream. Its branches are judged against each other
    /// apart, and at every launch, since the memory behind their addresses can change.
    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        let stream = self.usable(stream)?;
        if self.invalidate_capture_on(stream)? {
            violation!(STREAM_CAPTURE_UNSUPPORTED, "a graph cannot be launched into a capture");
        }
        let Executable { nodes, launches, .. } = self.executables.get(executable)?;
        let (nodes, launches) = (nodes.clone(), launches.clone());
        self.follow(stream, &launches);
        let mut branches = History::default();
        for node in nodes.iter() {
            for (bytes, mut access) in self.run(stream, &node.work)? {
                (access.tick, access.stream) = (node.tick, node.stream);
                if let Some(rival) = branches.record(bytes, &access, |tick| node.follows.contains(tick)) {
                    self.report(&format!("race between branches of a graph: {access} and {rival}"));
                    branches = History::default();
                    break;
                }
            }
        }
        self.executables[executable].launches = self.streams[stream].work.clone();
        Ok(())
    }
}
