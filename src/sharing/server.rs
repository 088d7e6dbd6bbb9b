//! The exporter's side: one thread that accepts connections, and one for each importer.
//!
//! With a thread to itself, an importer that stalls holds up nobody else. The threads do not keep the heap alive, but
//! their leases do.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::handle::SocketName;
use super::process::{Descriptor, unless_exiting};
use super::protocol::{BATCH, Layout, LeaseId, Reply, Request};
use super::socket::{Deadline, Listener, RETRY_AFTER, Socket};
use super::{SharingError, Token, exporting_driver};
use crate::driver::fork::Process;
use crate::engine::Engine;
use crate::engine::registrations::{self, LeaseEnd, Registered};
use crate::error::{Error, Result};

/// How long the leases of a dying importer last at most, if its end cannot be seen sooner.
const LONGEST_DEATH: Duration = Duration::from_secs(2);

/// A heap's server, which starts at its first export and stops when the heap is dropped.
#[derive(Default)]
pub(crate) struct Exporter {
    server: Mutex<Option<Server>>,
}

impl Exporter {
    /// Returns where it listens.
    pub(super) fn start(&self, engine: &Arc<Engine>) -> Result<SocketName, SharingError> {
        let mut server = self.server.lock();
        let running = match server.take() {
            Some(running) => running,
            None => Server::start(engine)?,
        };
        Ok(server.insert(running).name.clone())
    }
}

struct Server {
    name: SocketName,
    /// An eventfd that tells the accepting thread to end.
    stop: Arc<Descriptor>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

impl Server {
    fn start(engine: &Arc<Engine>) -> Result<Self, SharingError> {
        let name = SocketName::random(engine.config.share_dir.as_deref())?;
        let listener = Listener::bind(&name)?;
        let stop = Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC));
        let stop = Arc::new(stop.map_err(SharingError::system("open an eventfd"))?);
        let (heap, timeout, stopped) = (Arc::downgrade(engine), engine.config.share_timeout, stop.clone());
        let thread = thread::Builder::new()
            .name("vmheap-export".into())
            .spawn(move || accept_until(&stopped, &listener, &heap, timeout))
            .map_err(|error| {
                SharingError::System(format!("cannot start a thread to serve exports: {error}"))
            })?;
        Ok(Self { name, stop, thread: Some(thread), process: Process::current() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            // A forked child has no such thread.
            std::mem::forget(thread);
        } else if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = thread.map(JoinHandle::join);
        }
    }
}

fn accept_until(stop: &Descriptor, listener: &Listener, engine: &Weak<Engine>, timeout: Duration) {
    loop {
        let mut files = [PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        let polled = Deadline::never().poll(&mut files);
        if !files[0].revents().is_empty() {
            return;
        }
        match polled.and_then(|()| listener.accept()) {
            Ok(socket) => {
                let session = Session { socket, engine: engine.clone(), leases: HashMap::default() };
                // If there is no thread to be had, the session is dropped and the importer sees the socket close.
                let _ =
                    thread::Builder::new().name("vmheap-lease".into()).spawn(move || session.serve(timeout));
            }
            Err(SharingError::OtherUser) => {}
            // Probably the process is out of descriptors. The connection stays in the backlog.
            Err(_) => thread::sleep(RETRY_AFTER),
        }
    }
}

/// Keeps a block's memory in place for one import, until it is ended.
struct Lease {
    engine: Arc<Engine>,
    token: Token,
    registered: Registered,
}

impl Lease {
    /// It may be all that is left of the heap, which then calls the driver as it goes.
    fn end(self, end: LeaseEnd) {
        let _ = self
            .engine
            .edit_quietly(|state| registrations::end_lease(state, self.token, &self.registered, end));
    }
}

/// All that one importer holds.
struct Session {
    socket: Socket,
    engine: Weak<Engine>,
    leases: HashMap<LeaseId, Lease>,
}

impl Session {
    /// Answers requests until the importer hangs up. One that holds no lease is also dropped after `timeout` of silence.
    fn serve(mut self, timeout: Duration) {
        loop {
            let deadline = if self.leases.is_empty() { Deadline::after(timeout) } else { Deadline::never() };
            match self.socket.receive(deadline) {
                Ok((message, _)) => self.handle(&message, deadline),
                // An importer that is still there may be using what it has leased.
                Err(SharingError::System(_)) if !self.leases.is_empty() => thread::sleep(RETRY_AFTER),
                Err(_) => break,
            }
        }
        if !self.leases.is_empty() {
            wait_for_end_of(self.socket.peer());
        }
        if unless_exiting(|| self.leases.drain().for_each(|(_, lease)| lease.end(LeaseEnd::Abandoned)))
            .is_none()
        {
            std::mem::forget(self.leases);
        }
    }

    fn handle(&mut self, message: &[u8], deadline: Deadline) {
        let Some((number, request)) = Request::decode(message) else { return };
        let answer = unless_exiting(|| self.answer(number, request))
            .unwrap_or_else(|| Err(SharingError::System("its process is ending".into()).into()));
        if matches!(request, Request::Forget(_)) {
            return;
        }
        let sent = answer
            .and_then(|(reply, files)| Ok(self.socket.send(&reply.encode(number), &files, deadline)?));
        if let Err(error) = sent {
            let _ = self.socket.send(&Reply::Failed(error.to_string()).encode(number), &[], deadline);
        }
    }

    fn answer(&mut self, number: u64, request: Request) -> Result<(Reply, Vec<Descriptor>)> {
        match request {
            Request::Open(token) => Ok((self.open(LeaseId(number), token)?, Vec::new())),
            Request::Fetch { lease, first } => self.fetch(lease, first),
            Request::Close(lease) | Request::Forget(lease) => {
                if let Some(lease) = self.leases.remove(&lease) {
                    lease.end(LeaseEnd::Closed);
                }
                Ok((Reply::Closed, Vec::new()))
            }
        }
    }

    fn open(&mut self, id: LeaseId, token: Token) -> Result<Reply> {
        let Entry::Vacant(place) = self.leases.entry(id) else {
            return Err(Error::InvalidArgument("the importer has used a request's number twice".into()));
        };
        let Some(engine) = self.engine.upgrade() else { return Ok(Reply::NotExported) };
        let share = exporting_driver(&engine)?;
        let Some(registered) =
            engine.edit_quietly(|state| registrations::begin_lease(state, token, share))??
        else {
            return Ok(Reply::NotExported);
        };
        let Registered { address, size, chunks, .. } = registered;
        place.insert(Lease { engine, token, registered });
        Ok(Reply::Opened(Layout { chunks, offset: address - chunks.address, size }))
    }

    fn fetch(&self, id: LeaseId, first: u64) -> Result<(Reply, Vec<Descriptor>)> {
        let unknown =
            || Error::InvalidArgument("the importer has asked for chunks that it has not leased".into());
        let lease = self.leases.get(&id).ok_or_else(unknown)?;
        let rest = lease.registered.handles.get(first as usize..).ok_or_else(unknown)?;
        let share = exporting_driver(&lease.engine)?;
        let (mut offsets, mut files) = (Vec::new(), Vec::new());
        for &chunk in rest.iter().take(BATCH) {
            files.push(Descriptor::open(|| {
                // SAFETY: the lease keeps the chunk, and began only because that is exportable.
                let exported = unsafe { share.export(chunk) }?;
                offsets.push(exported.offset);
                Ok::<_, Error>(exported.file)
            })?);
        }
        Ok((Reply::Fetched(offsets), files))
    }
}

/// An importer that hangs up with leases open is dying. Its socket may close before the driver has stopped its kernels,
/// which could then write to memory that has been reused. Both are over once the process has ended.
fn wait_for_end_of(importer: Option<Pid>) {
    match importer.map(|pid| Descriptor::open(|| pidfd_open(pid, PidfdFlags::empty()))) {
        Some(Ok(process)) => {
            _ = Deadline::after(LONGEST_DEATH).poll(&mut [PollFd::new(&process, PollFlags::IN)])
        }
        Some(Err(Errno::SRCH)) => {}
        // It is in another container, or the kernel is older than 5.3.
        _ => thread::sleep(LONGEST_DEATH),
    }
}
