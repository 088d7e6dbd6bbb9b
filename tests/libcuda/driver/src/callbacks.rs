//! Host functions that run when work has finished: stream callbacks and the destructors of user objects.

use std::ffi::c_void;

use crate::abi::{Handle, HostFn};
use crate::clock::Clock;
use crate::driver::Driver;
use crate::status::{Result, require, violation};

#[derive(Clone)]
pub struct Callback {
    function: HostFn,
    data: usize,
    pub after: Clock,
}

impl Callback {
    pub fn new(function: Option<HostFn>, data: usize) -> Result<Self> {
        let Some(function) = function else { violation!(INVALID_VALUE, "the host function is null") };
        Ok(Self { function, data, after: Clock::default() })
    }

    pub fn run(self) {
        // SAFETY: the program gave us this function to call with this argument.
        unsafe { (self.function)(self.data as *mut c_void) }
    }
}

pub struct UserObject {
    pub references: u64,
    pub destructor: Callback,
}

impl Driver {
    /// The callbacks whose work has finished. Running one tells the host so.
    pub fn take_due_callbacks(&mut self) -> Vec<Callback> {
        let due: Vec<_> =
            self.callbacks.extract_if(.., |callback| self.progress.poll(&callback.after)).collect();
        due.iter().for_each(|callback| self.progress.report(&callback.after));
        due
    }

    pub fn give_to_graph(&mut self, graph: Handle, object: Handle, count: u32, moved: bool) -> Result {
        let (graph, held) = (self.graphs.get_mut(graph)?, self.user_objects.get_mut(object)?);
        held.references += if moved { 0 } else { u64::from(count) };
        graph.user_objects.extend(std::iter::repeat_n(object, count as usize));
        Ok(())
    }

    /// Drops references that were needed until `work` finishes.
    pub fn release_user_object(&mut self, object: Handle, count: u64, work: &Clock) -> Result {
        let held = self.user_objects.get_mut(object)?;
        require!(count <= held.references, "user object {object:#x} has fewer than {count} references");
        held.references -= count;
        held.destructor.after.join(work);
        if held.references == 0 {
            self.callbacks.push(self.user_objects.remove(object)?.destructor);
        }
        Ok(())
    }
}
