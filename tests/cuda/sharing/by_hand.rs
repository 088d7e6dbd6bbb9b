//! Either end of the sharing protocol, spoken without vmheap, so that a test can break its rules or fall silent.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use vmheap::ShareHandle;

// The kinds of request. The reply to each of the first three has the same kind.
pub const OPEN: u64 = 1;
pub const FETCH: u64 = 2;
pub const CLOSE: u64 = 3;
pub const FORGET: u64 = 4;

/// Where the exporter of `handle` listens.
fn address_of(handle: &ShareHandle) -> SocketAddrUnix {
    let id: String = handle.to_bytes()[24..32].iter().map(|byte| format!("{byte:02x}")).collect();
    SocketAddrUnix::new_abstract_name(format!("vmheap-{id}").as_bytes()).unwrap()
}

fn new_socket(flags: SocketFlags) -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | flags, None).unwrap()
}

/// So that a test whose other side has failed does not wait for ever.
fn with_timeout(socket: OwnedFd) -> OwnedFd {
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(20))).unwrap();
    socket
}

/// Connects to a stopped exporter of the test's own until the kernel will queue no more connections for it.
pub fn fill_backlog(handle: &ShareHandle) {
    // A connection stays in the queue after it has been closed.
    loop {
        match net::connect(new_socket(SocketFlags::NONBLOCK), &address_of(handle)) {
            Err(Errno::AGAIN) => return,
            result => result.unwrap(),
        }
    }
}

/// An exporter that the test plays.
pub struct Listener(OwnedFd);

impl Listener {
    /// Returns it with a handle that names the device of `model`, and its own socket.
    pub fn like(model: &ShareHandle) -> (Self, ShareHandle) {
        let mut bytes = model.to_bytes();
        bytes[24] ^= 1;
        let handle = ShareHandle::from_bytes(&bytes).unwrap();
        let socket = with_timeout(new_socket(SocketFlags::empty()));
        net::bind(&socket, &address_of(&handle)).unwrap();
        net::listen(&socket, 1).unwrap();
        (Self(socket), handle)
    }

    pub fn accept(&self) -> Connection {
        Connection(with_timeout(net::accept_with(&self.0, SocketFlags::CLOEXEC).unwrap()))
    }
}

pub struct Connection(OwnedFd);

impl Connection {
    /// Connects to an exporter of the test's own.
    pub fn to(handle: &ShareHandle) -> Self {
        let socket = with_timeout(new_socket(SocketFlags::empty()));
        net::connect(&socket, &address_of(handle)).unwrap();
        Self(socket)
    }

    pub fn send_bytes(&self, bytes: &[u8], files: &[BorrowedFd]) -> Result<usize> {
        let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(files.len()))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)));
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
    }

    /// Sends a message: its number, its kind and its fields.
    pub fn send(&self, words: &[u64], files: &[BorrowedFd]) -> Result<usize> {
        self.send_bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(), files)
    }

    /// Asks for a lease on the block of `handle`. The lease is known by the request's number.
    pub fn send_open(&self, number: u64, handle: &ShareHandle) -> Result<usize> {
        let message = [&number.to_le_bytes(), &OPEN.to_le_bytes(), &handle.to_bytes()[32..48]];
        self.send_bytes(&message.concat(), &[])
    }

    /// The next message. It is empty if the other end has hung up.
    pub fn receive(&self) -> Vec<u8> {
        let mut message = [0; 512];
        match net::recv(&self.0, &mut message, RecvFlags::empty()) {
            Err(Errno::CONNRESET) => Vec::new(),
            result => message[..result.unwrap().0].to_vec(),
        }
    }

    /// The number of the next message, which must be of this kind.
    #[track_caller]
    pub fn expect(&self, kind: u64) -> u64 {
        let message = self.receive();
        let words: Vec<u64> = message.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        assert_eq!(words.get(1), Some(&kind), "{words:?}");
        words[0]
    }

    /// Answers the next request, which must be of this kind.
    #[track_caller]
    pub fn answer(&self, kind: u64, fields: &[u64], files: &[BorrowedFd]) {
        self.send(&[&[self.expect(kind), kind], fields].concat(), files).unwrap();
    }
}
