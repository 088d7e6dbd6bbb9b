//! Unix sockets that carry whole messages with descriptors, between processes of one user.
//!
//! All sockets are non-blocking, and all waiting is done in `poll`. That gives every call a deadline, and keeps the calls
//! that open descriptors short, which [`Descriptor`] needs.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, chmod};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, geteuid};

use super::SharingError;
use super::handle::SocketName;
use super::process::{self, Descriptor, SocketFile};
use super::protocol::{BATCH, LONGEST_MESSAGE};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 128;
/// How long to pause before trying again, where the kernel has no way to wait.
pub(super) const RETRY_AFTER: Duration = Duration::from_millis(10);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));

/// When to give up waiting.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(super) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(super) fn never() -> Self {
        Self::after(Duration::MAX)
    }

    pub(super) fn left(self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }

    pub(super) fn missed(self) -> SharingError {
        SharingError::TimedOut(self.timeout)
    }

    /// Waits until something happens to one of `files`.
    pub(super) fn poll(self, files: &mut [PollFd]) -> Result<(), SharingError> {
        loop {
            // A time too long for the kernel is as good as none.
            match poll(files, Timespec::try_from(self.left()).ok().as_ref()) {
                Ok(0) => return Err(self.missed()),
                Err(Errno::INTR) => {}
                result => return result.map(drop).map_err(SharingError::system("wait for a socket")),
            }
        }
    }
}

fn new_socket() -> Result<Descriptor, SharingError> {
    process::install_handlers()?;
    Descriptor::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
        .map_err(SharingError::system("open a socket"))
}

fn address_of(name: &SocketName) -> Result<SocketAddrUnix, Errno> {
    match name.path() {
        Some(path) => SocketAddrUnix::new(path),
        None => SocketAddrUnix::new_abstract_name(name.file_name().as_bytes()),
    }
}

/// The user and the process at the other end. rustix has such a call, but its type cannot hold the 0 that the kernel
/// gives for a process in another container.
#[allow(unsafe_code, reason = "see above")]
fn peer_of(socket: BorrowedFd) -> Result<(libc::uid_t, Option<Pid>), Errno> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: it writes at most `length` bytes of credentials.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    match status {
        0 => Ok((peer.uid, Pid::from_raw(peer.pid))),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    socket: Descriptor,
    _file: Option<SocketFile>,
}

impl Listener {
    pub(super) fn bind(name: &SocketName) -> Result<Self, SharingError> {
        let failed = SharingError::system(match &name.folder {
            Some(folder) => format!("listen in FLAGS_vmm_share_dir={}", folder.display()),
            None => "listen on an abstract socket".into(),
        });
        let socket = new_socket()?;
        address_of(name).and_then(|address| net::bind(&socket, &address)).map_err(&failed)?;
        let listener = Self { socket, _file: name.path().map(SocketFile::new) };
        if let Some(path) = name.path() {
            chmod(path, Mode::RUSR | Mode::WUSR).map_err(&failed)?;
        }
        net::listen(&listener.socket, BACKLOG).map_err(&failed)?;
        Ok(listener)
    }

    /// The next connection. It does not wait for one.
    pub(super) fn accept(&self) -> Result<Socket, SharingError> {
        let accepted = Descriptor::open(|| net::accept_with(&self.socket, FLAGS));
        Socket::if_of_this_user(accepted.map_err(SharingError::system("accept a connection"))?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// One end of a connection to a process of this user. A peer that has hung up is [`SharingError::ExporterGone`].
#[derive(Debug)]
pub(super) struct Socket {
    socket: Descriptor,
    peer: Option<Pid>,
}

impl Socket {
    pub(super) fn connect(name: &SocketName, deadline: Deadline) -> Result<Self, SharingError> {
        let socket = new_socket()?;
        loop {
            match address_of(name).and_then(|address| net::connect(&socket, &address)) {
                Ok(()) => return Self::if_of_this_user(socket),
                // The exporter's backlog is full.
                Err(Errno::AGAIN) if deadline.left().is_zero() => return Err(deadline.missed()),
                Err(Errno::AGAIN | Errno::INTR) => thread::sleep(RETRY_AFTER),
                Err(Errno::CONNREFUSED | Errno::NOENT) => return Err(SharingError::ExporterGone),
                Err(Errno::ACCESS) => return Err(SharingError::OtherUser),
                Err(errno) => return Err(SharingError::system("connect to the exporter")(errno)),
            }
        }
    }

    /// Both ends check. Anybody can connect to an abstract socket, and anybody can take its name once it is closed.
    fn if_of_this_user(socket: Descriptor) -> Result<Self, SharingError> {
        let (user, peer) =
            peer_of(socket.as_fd()).map_err(SharingError::system("ask who a socket's peer is"))?;
        if user == geteuid().as_raw() { Ok(Self { socket, peer }) } else { Err(SharingError::OtherUser) }
    }

    /// The peer's process, unless it is in a PID namespace that this one cannot see into.
    pub(super) fn peer(&self) -> Option<Pid> {
        self.peer
    }

    /// Whether a message has come, or the peer has hung up.
    pub(super) fn has_input(&self) -> bool {
        Deadline::after(Duration::ZERO).poll(&mut [PollFd::new(&self.socket, PollFlags::IN)]).is_ok()
    }

    /// Sends a message with up to [`BATCH`] descriptors: all of it, or nothing.
    pub(super) fn send(
        &self,
        message: &[u8],
        files: &[Descriptor],
        deadline: Deadline,
    ) -> Result<(), SharingError> {
        let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            let fits = control.push(SendAncillaryMessage::ScmRights(&files));
            assert!(fits, "a message has at most one batch of descriptors");
        }
        loop {
            match net::sendmsg(&self.socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL) {
                Ok(_) => return Ok(()),
                Err(errno) => self.wait_after(errno, PollFlags::OUT, deadline)?,
            }
        }
    }

    /// The next message, and the descriptors that came with it.
    pub(super) fn receive(&self, deadline: Deadline) -> Result<(Vec<u8>, Vec<Descriptor>), SharingError> {
        let mut message = vec![0; LONGEST_MESSAGE];
        let (mut length, mut flags) = (0, ReturnFlags::empty());
        let mut was_reset = false;
        let files = loop {
            let received = Descriptor::open_all(|| {
                let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
                let mut control = RecvAncillaryBuffer::new(&mut space);
                let buffers = &mut [IoSliceMut::new(&mut message)];
                let header = net::recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
                (length, flags) = (header.bytes, header.flags);
                let mut files = Vec::new();
                for part in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(rights) = part {
                        files.extend(rights);
                    }
                }
                Ok(files)
            });
            match received {
                Ok(files) => break files,
                // The peer hung up without reading all that we sent. Its last messages still follow.
                Err(Errno::CONNRESET) if !was_reset => was_reset = true,
                Err(errno) => self.wait_after(errno, PollFlags::IN, deadline)?,
            }
        };
        if length == 0 {
            return Err(SharingError::ExporterGone);
        }
        // The kernel drops the descriptors that this process has no room for.
        if flags.contains(ReturnFlags::CTRUNC) {
            return Err(SharingError::system("receive the chunks' descriptors")(Errno::MFILE));
        }
        message.truncate(length);
        Ok((message, files))
    }

    /// After a call has failed with `errno`: waits until it is worth repeating, or says why it is not.
    fn wait_after(&self, errno: Errno, event: PollFlags, deadline: Deadline) -> Result<(), SharingError> {
        match errno {
            Errno::AGAIN | Errno::INTR => deadline.poll(&mut [PollFd::new(&self.socket, event)]),
            Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN => Err(SharingError::ExporterGone),
            _ => Err(SharingError::system("talk to the other process")(errno)),
        }
    }
}
