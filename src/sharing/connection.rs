//! The importer's end of the socket to one exporting heap, and the leases that it holds there.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::handle::SocketName;
use super::process::Descriptor;
use super::protocol::{Layout, LeaseId, Reply, Request};
use super::socket::{Deadline, RETRY_AFTER, Socket};
use super::{SharingError, Token};
use crate::driver::share::ChunkFile;

/// How long closing a lease waits for the answer at most. It waits only so that the exporter has its memory back by the
/// time that it hears so from the program, and nothing is lost by giving up.
const LONGEST_CLOSE: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    socket: Socket,
    timeout: Duration,
    last_number: AtomicU64,
    /// Held from sending a request until its reply has come, so that no other thread takes that.
    turn: Mutex<()>,
    /// The last request timed out. Until the exporter is heard from, closing does not wait, or a thousand imports would
    /// wait a thousand times.
    is_stalled: AtomicBool,
    backlog: Mutex<Backlog>,
}

/// Leases whose end could not be sent, because the exporter has stalled and the socket is full. A thread sends them when
/// there is room, since the program may never call us again.
#[derive(Default)]
struct Backlog {
    leases: Vec<LeaseId>,
    has_thread: bool,
}

impl Connection {
    /// A container may have the socket's folder mounted at another path than the exporter's, so `own_folder` is tried first.
    pub(super) fn new(
        name: &SocketName,
        own_folder: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self, SharingError> {
        let deadline = Deadline::after(timeout);
        let in_own_folder = own_folder.filter(|_| name.folder.is_some()).map(|folder| {
            Socket::connect(&SocketName { id: name.id, folder: Some(folder.into()) }, deadline)
        });
        let socket = match in_own_folder {
            None | Some(Err(SharingError::ExporterGone)) => Socket::connect(name, deadline)?,
            Some(connected) => connected?,
        };
        Ok(Self {
            socket,
            timeout,
            last_number: AtomicU64::new(0),
            turn: Mutex::new(()),
            is_stalled: AtomicBool::new(false),
            backlog: Mutex::default(),
        })
    }

    fn next_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    fn ask(
        &self,
        number: u64,
        request: Request,
        timeout: Duration,
    ) -> Result<(Reply, Vec<Descriptor>), SharingError> {
        let answer = self.exchange(number, request, Deadline::after(timeout));
        self.is_stalled.store(matches!(answer, Err(SharingError::TimedOut(_))), Relaxed);
        match answer? {
            (Reply::NotExported, _) => Err(SharingError::NotExported),
            (Reply::Failed(why), _) => Err(SharingError::ExporterFailed(why)),
            answer => Ok(answer),
        }
    }

    fn exchange(
        &self,
        number: u64,
        request: Request,
        deadline: Deadline,
    ) -> Result<(Reply, Vec<Descriptor>), SharingError> {
        let _turn = self.turn.try_lock_for(deadline.left()).ok_or_else(|| deadline.missed())?;
        self.socket.send(&request.encode(number), &[], deadline)?;
        loop {
            let (message, files) = self.socket.receive(deadline)?;
            let (answered, reply) = Reply::decode(&message).ok_or_else(SharingError::bad_reply)?;
            // Any other is the late reply to a request that timed out.
            if answered == number {
                return Ok((reply, files));
            }
        }
    }

    fn close(self: &Arc<Self>, lease: LeaseId) {
        let has_resumed = || !self.backlog.lock().has_thread && self.socket.has_input();
        let may_answer = !self.is_stalled.load(Relaxed) || has_resumed();
        let timeout = self.timeout.min(LONGEST_CLOSE);
        if may_answer && self.ask(self.next_number(), Request::Close(lease), timeout).is_ok() {
            return;
        }
        // Closing a lease twice does no harm.
        if !self.forget(lease, Deadline::after(Duration::ZERO)) {
            self.add_to_backlog(lease);
        }
    }

    /// Ends a lease without waiting for an answer. Returns false if that could not be sent.
    fn forget(&self, lease: LeaseId, deadline: Deadline) -> bool {
        let sent = self.socket.send(&Request::Forget(lease).encode(self.next_number()), &[], deadline);
        matches!(sent, Ok(()) | Err(SharingError::ExporterGone))
    }

    fn add_to_backlog(self: &Arc<Self>, lease: LeaseId) {
        let mut backlog = self.backlog.lock();
        backlog.leases.push(lease);
        if !backlog.has_thread {
            // The thread keeps the connection open, so the exporter does not take these leases for abandoned.
            let connection = self.clone();
            let spawned =
                thread::Builder::new().name("vmheap-close".into()).spawn(move || connection.send_backlog());
            backlog.has_thread = spawned.is_ok();
        }
    }

    fn send_backlog(&self) {
        loop {
            let mut backlog = self.backlog.lock();
            let Some(lease) = backlog.leases.pop() else {
                backlog.has_thread = false;
                return;
            };
            drop(backlog);
            while !self.forget(lease, Deadline::never()) {
                thread::sleep(RETRY_AFTER);
            }
        }
    }
}

/// While it lives, the exporter keeps a block's memory in place and gives it to nobody else.
pub(super) struct Lease {
    connection: Arc<Connection>,
    id: LeaseId,
}

impl Lease {
    pub(super) fn open(connection: Arc<Connection>, token: Token) -> Result<(Self, Layout), SharingError> {
        // It is made first because an exporter that answers too late has granted it all the same.
        let lease = Self { id: LeaseId(connection.next_number()), connection };
        match lease.connection.ask(lease.id.0, Request::Open(token), lease.connection.timeout)? {
            (Reply::Opened(layout), _) => Ok((lease, layout)),
            _ => Err(SharingError::bad_reply()),
        }
    }

    /// The next batch of the block's chunks, from the one with index `first`. It is never empty.
    pub(super) fn fetch(&self, first: u64) -> Result<Vec<ChunkFile<Descriptor>>, SharingError> {
        let (connection, request) = (&self.connection, Request::Fetch { lease: self.id, first });
        match connection.ask(connection.next_number(), request, connection.timeout)? {
            (Reply::Fetched(offsets), files) if offsets.len() == files.len() && !files.is_empty() => {
                Ok(files.into_iter().zip(offsets).map(|(file, offset)| ChunkFile { file, offset }).collect())
            }
            _ => Err(SharingError::bad_reply()),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.connection.close(self.id);
    }
}
