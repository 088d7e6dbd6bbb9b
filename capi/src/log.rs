//! Where the heaps' log goes: to standard error, to a function, or into a queue.
//!
//! The queue is for a language with a lock of its own, such as Python. A message arises on a thread that is allocating,
//! which may hold one of a framework's locks. If that thread waited for the interpreter's lock while another thread had it
//! and wanted the framework's, both would wait for ever. With a queue, the allocating thread waits for nobody.
//!
//! Finding the destination takes no lock, and a forked child leaves its parent's queue alone, so `fork` is safe at any
//! moment.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_void};
use std::fmt::Debug;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::SystemTime;
use std::{process, ptr};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use crate::arguments::{Growing, answer_struct};
use crate::status::{run, vmheap_status};

/// A compaction, or a request that ran out of memory. The levels have the numbers of Python's `logging`.
pub const VMHEAP_LOG_INFO: u32 = 20;
/// Something that the user should know of, such as a misspelt flag or a recording that has stopped.
pub const VMHEAP_LOG_WARNING: u32 = 30;
/// A failure that no call could return.
pub const VMHEAP_LOG_ERROR: u32 = 40;

/// A queue takes messages until it has this many. Warnings have as many places again, so that nothing crowds them out.
const QUEUE_LENGTH: usize = 4096;

/// A message of the log.
#[repr(C)]
pub struct vmheap_log_message {
    /// One line of text, with no line ending. From `vmheap_log_take`, null means that the queue is empty.
    pub text: *const c_char,
    /// When it arose, in seconds since 1970.
    pub time: f64,
    /// One of `VMHEAP_LOG_*`.
    pub level: u64,
}

impl Growing for vmheap_log_message {
    const NAME: &str = "vmheap_log_message";
    const FIRST_SIZE: usize = 24;
}

struct Message {
    text: CString,
    time: f64,
    level: u32,
}

impl Message {
    fn new(level: u32, text: &str) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        Self { text: CString::new(text.replace(['\0', '\n'], " ")).unwrap_or_default(), time, level }
    }

    fn for_c(&self) -> vmheap_log_message {
        vmheap_log_message { text: self.text.as_ptr(), time: self.time, level: self.level.into() }
    }

    /// One `write`, and not through Rust's lock on standard error, which a forked child might find taken.
    fn print(&self) {
        let name = match self.level {
            VMHEAP_LOG_ERROR => "error: ",
            VMHEAP_LOG_WARNING => "warning: ",
            _ => "",
        };
        let line = format!("vmheap: {name}{}\n", self.text.to_string_lossy());
        // SAFETY: the line has that many bytes.
        unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    }
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    /// How many messages have found it full since that was last reported, and the highest of their levels.
    lost: u64,
    lost_level: u32,
}

impl Queue {
    fn push(&mut self, message: Message) {
        let room = if message.level >= VMHEAP_LOG_WARNING { 2 * QUEUE_LENGTH } else { QUEUE_LENGTH };
        if self.messages.len() < room {
            self.messages.push_back(message);
        } else {
            self.lost += 1;
            self.lost_level = self.lost_level.max(message.level);
        }
    }

    /// The oldest message of at least `level`. Those before it are dropped.
    fn take(&mut self, level: u32) -> Option<Message> {
        while let Some(message) = self.messages.pop_front() {
            if message.level >= level {
                return Some(message);
            }
        }
        let (lost, lost_level) = (std::mem::take(&mut self.lost), std::mem::take(&mut self.lost_level));
        let text = || format!("{lost} messages were dropped, because they came faster than they were read");
        (lost > 0 && lost_level >= level).then(|| Message::new(lost_level, &text()))
    }
}

/// A queue that threads share.
struct SharedQueue {
    queue: Mutex<Queue>,
    /// Written under the lock and read without it, since Python asks after each of its calls.
    may_have_messages: AtomicBool,
    process: u32,
}

impl SharedQueue {
    fn new() -> Self {
        Self { queue: Mutex::default(), may_have_messages: AtomicBool::new(false), process: process::id() }
    }

    /// `None` in a forked child, in which the lock may be held by a thread that no longer exists.
    fn lock(&self) -> Option<MutexGuard<'_, Queue>> {
        (self.process == process::id()).then(|| self.queue.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn push(&self, message: Message) {
        if let Some(mut queue) = self.lock() {
            queue.push(message);
            self.may_have_messages.store(true, Release);
        } else if message.level >= DEFAULT.level {
            message.print();
        }
    }

    fn take(&self, level: u32) -> Option<Message> {
        let mut queue = self.lock()?;
        let message = queue.take(level);
        self.may_have_messages.store(message.is_some(), Release);
        message
    }
}

enum Sink {
    StandardError,
    /// The context is a pointer, kept as a number so that any thread may have it.
    Function {
        hear: extern "C" fn(&vmheap_log_message, *mut c_void),
        context: usize,
    },
    Queue(SharedQueue),
}

struct Destination {
    /// The least level that it wants.
    level: u32,
    sink: Sink,
}

static DEFAULT: Destination = Destination { level: VMHEAP_LOG_WARNING, sink: Sink::StandardError };
/// Every destination that was ever chosen, since another thread may still be using an old one.
static CHOSEN: boxcar::Vec<Destination> = boxcar::Vec::new();
/// The index of the one in use, or one beyond them all for the default.
static CURRENT: AtomicUsize = AtomicUsize::new(u32::MAX as usize);

impl Destination {
    fn current() -> &'static Self {
        CHOSEN.get(CURRENT.load(Acquire)).unwrap_or(&DEFAULT)
    }

    fn choose(self) {
        subscribe();
        CURRENT.store(CHOSEN.push(self), Release);
    }

    fn queue(&self) -> Option<&SharedQueue> {
        if let Sink::Queue(queue) = &self.sink { Some(queue) } else { None }
    }

    fn send(&self, message: Message) {
        match &self.sink {
            Sink::StandardError => message.print(),
            Sink::Function { hear, context } => {
                hear(&message.for_c(), ptr::with_exposed_provenance_mut(*context))
            }
            Sink::Queue(queue) => queue.push(message),
        }
    }
}

fn level_of(metadata: &Metadata) -> u32 {
    match *metadata.level() {
        Level::ERROR => VMHEAP_LOG_ERROR,
        Level::WARN => VMHEAP_LOG_WARNING,
        _ => VMHEAP_LOG_INFO,
    }
}

/// Hands the Rust crates' `tracing` events to the current destination. They have no spans.
struct Forwarder;

impl Subscriber for Forwarder {
    /// The level can change at any time, so no answer may be cached.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        level_of(metadata) >= Destination::current().level
    }

    fn event(&self, event: &Event) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                Destination::current().send(Message::new(level_of(event.metadata()), &format!("{value:?}")));
            }
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Call it before anything can log.
pub(crate) fn subscribe() {
    static ONCE: Once = Once::new();
    // This fails only in a Rust program that links the library in and has a subscriber of its own, which then gets the log.
    ONCE.call_once(|| _ = tracing::subscriber::set_global_default(Forwarder));
}

/// From now on, calls `hear` with each message of at least `level`, from all heaps. If `hear` is null they go to standard
/// error, as warnings do until this is called.
///
/// `hear` runs on the thread whose call caused the message, perhaps on several at once, and must not call the library.
/// The message is valid only until it returns. Keep an earlier `context` until the calls that other threads are making
/// to the library have returned.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_log_to(
    level: u32,
    hear: Option<extern "C" fn(message: &vmheap_log_message, context: *mut c_void)>,
    context: *mut c_void,
) -> vmheap_status {
    run(|| {
        let context = context.expose_provenance();
        Destination {
            level,
            sink: hear.map_or(Sink::StandardError, |hear| Sink::Function { hear, context }),
        }
        .choose();
        Ok(())
    })
}

/// From now on, keeps each message of at least `level` in a new queue for `vmheap_log_take`. Use this if hearing of one
/// would need a lock, such as Python's. The queue holds 4,096 messages, and says so if it has dropped any. A forked child
/// prints its warnings, until it asks for a queue of its own.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_log_to_queue(level: u32) -> vmheap_status {
    run(|| {
        Destination { level, sink: Sink::Queue(SharedQueue::new()) }.choose();
        Ok(())
    })
}

/// Whether `vmheap_log_take` may find a message. It takes no lock, so it can be asked after every call.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_log_has_messages() -> bool {
    Destination::current().queue().is_some_and(|queue| queue.may_have_messages.load(Acquire))
}

/// Takes the oldest message of at least `level` from the queue, and drops those before it. It does not wait. The text is
/// valid until this thread takes another.
///
/// # Safety
/// `message` has `message_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_log_take(
    level: u32,
    message: *mut vmheap_log_message,
    message_size: usize,
) -> vmheap_status {
    thread_local!(static TAKEN: RefCell<Option<Message>> = const { RefCell::new(None) });
    let take = || {
        let taken = Destination::current().queue()?.take(level)?;
        // A thread that is ending may have no place for it any more.
        TAKEN.try_with(|kept| kept.borrow_mut().insert(taken).for_c()).ok()
    };
    let none = vmheap_log_message { text: ptr::null(), time: 0.0, level: 0 };
    // SAFETY: the caller vouches for the struct.
    unsafe { answer_struct(message, message_size, || Ok(take().unwrap_or(none))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_keeps_warnings_and_reports_what_it_dropped() {
        let mut queue = Queue::default();
        for _ in 0..QUEUE_LENGTH + 3 {
            queue.push(Message::new(VMHEAP_LOG_INFO, "routine"));
        }
        queue.push(Message::new(VMHEAP_LOG_WARNING, "unusual"));
        assert_eq!(queue.take(VMHEAP_LOG_WARNING).unwrap().text.as_c_str(), c"unusual");
        assert!(queue.take(VMHEAP_LOG_INFO).unwrap().text.to_bytes().starts_with(b"3 messages were dropped"));
        assert!(queue.take(VMHEAP_LOG_INFO).is_none());
    }
}
