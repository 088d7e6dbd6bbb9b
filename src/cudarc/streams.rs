//! One `Stream` for each of cudarc's.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;
use parking_lot::Mutex;

use crate::driver::cuda::Queue;
use crate::driver::fork::Process;
use crate::error::{Error, Result};
use crate::stream::weak::WeakStream;
use crate::stream::{Lifetime, Stream};

const PER_THREAD_HANDLE: usize = 2;

/// Which queue a `CudaStream` means on the calling thread. Several can mean one: each call to
/// `default_stream` makes another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    context: usize,
    handle: usize,
    thread: Option<ThreadId>,
}

impl Identity {
    pub(super) fn of(stream: &CudaStream) -> Self {
        let handle = stream.cu_stream().addr();
        let thread = (handle == PER_THREAD_HANDLE).then(|| thread::current().id());
        Self { context: stream.context().cu_ctx().addr(), handle, thread }
    }
}

/// A live `Stream` keeps its CUDA stream alive, so the driver cannot give that handle to another.
struct Adopted {
    process: Process,
    streams: Mutex<HashMap<Identity, WeakStream>>,
}

static ADOPTED: LazyLock<Adopted> =
    LazyLock::new(|| Adopted { process: Process::current(), streams: Mutex::default() });

/// The [`Stream`] for one of cudarc's, which it keeps alive. Asking again gives the same one.
///
/// For the per-thread default stream it is the calling thread's, and each free on it records an event.
/// A stream of any context but its device's primary one is refused.
pub fn stream_of(stream: &Arc<CudaStream>) -> Result<Stream> {
    let context = stream.context();
    if !context.is_primary() {
        return Err(Error::InvalidArgument(
            "the stream is not of its device's primary context; make the context with CudaContext::new"
                .into(),
        ));
    } else if !ADOPTED.process.is_current() {
        return Err(Error::Forked);
    }
    let (identity, mut streams) = (Identity::of(stream), ADOPTED.streams.lock());
    if let Some(known) = streams.get(&identity).and_then(WeakStream::upgrade) {
        return Ok(known);
    }
    let owner = Box::new(stream.clone());
    // SAFETY: the context is the primary one, and the queue holds the stream's owner.
    let queue = unsafe { Queue::adopt(context.ordinal() as u32, stream.cu_stream(), Some(owner)) }?;
    let adopted = Stream::from_cuda(queue, Lifetime::Lasting);
    if streams.len() == streams.capacity() {
        streams.retain(|_, stream| stream.is_alive());
    }
    streams.insert(identity, WeakStream::new(&adopted));
    Ok(adopted)
}
