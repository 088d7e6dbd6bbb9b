//! Writes what a heap does as a trace.

mod error;
mod file;
mod scribe;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, mem, process};

use parking_lot::Mutex;
use vmheap::{Event, Heap, Snapshot, Subscription};

pub use self::error::RecordError;
use self::file::TraceFile;
use self::scribe::Scribe;

/// Writes a heap's calls to a file that [`Replay`](crate::Replay) can run, until it is dropped.
///
/// Each row goes to the operating system at once, so a killed job loses only the calls under way.
/// It does not keep the heap alive, and in a forked child it does nothing.
///
/// ```
/// use vmheap_trace::{Recorder, Trace};
///
/// # let folder = tempfile::tempdir()?;
/// let heap = vmheap::Heap::host(Default::default())?;
/// let recorder = Recorder::start(&heap, &folder)?;
/// drop(heap.alloc(4096)?);
///
/// let path = recorder.finish()?;
/// assert_eq!(Trace::open(path)?.peak_requested_bytes(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping it ends the recording"]
pub struct Recorder {
    path: PathBuf,
    state: Arc<Mutex<State>>,
    process: u32,
    _listening: Subscription,
}

enum State {
    /// The snapshot that the file begins with is not yet taken, so events must wait.
    Starting(Vec<Event>),
    Writing(Box<Scribe>, TraceFile),
    Failed(RecordError),
    Finished,
}

impl Recorder {
    /// Starts a new file in `folder`, which is made if need be, with the blocks that are live now.
    ///
    /// The name is `vmheap-<process id>-device<number>.csv`. If that is taken it gets `-2`, and so on.
    pub fn start(heap: &Heap, folder: impl AsRef<Path>) -> Result<Self, RecordError> {
        // Listening comes first, so that nothing falls between the snapshot and the first event.
        let state = Arc::new(Mutex::new(State::Starting(Vec::new())));
        let heard = state.clone();
        let listening = heap.listen(move |event| heard.lock().hear(event))?;
        let snapshot = heap.snapshot()?;

        let file = TraceFile::create(folder.as_ref(), heap)?;
        let path = file.path().to_owned();
        state.lock().begin(&snapshot, heap.default_stream().id(), file)?;
        Ok(Self { path, state, process: process::id(), _listening: listening })
    }

    /// Starts in the heap's [`record_dir`](vmheap::Config::record_dir), which `FLAGS_vmm_record_dir`
    /// sets, if it has one.
    pub fn if_configured(heap: &Heap) -> Result<Option<Self>, RecordError> {
        heap.config().record_dir.map(|folder| Self::start(heap, folder)).transpose()
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Ends the recording and returns its path once the file is on disk, or the error that cut it short.
    ///
    /// The last rows may be missing if another thread is still in a call to the heap.
    pub fn finish(self) -> Result<PathBuf, RecordError> {
        // The file is the parent's, and the lock's holder may not have survived the fork.
        if process::id() == self.process {
            let state = mem::replace(&mut *self.state.lock(), State::Finished);
            match state {
                State::Writing(_, file) => file.close()?,
                State::Failed(error) => return Err(error),
                State::Starting(_) | State::Finished => {}
            }
        }
        Ok(self.path)
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("path", &self.path).finish_non_exhaustive()
    }
}

impl State {
    fn begin(
        &mut self,
        snapshot: &Snapshot,
        default_stream: u64,
        mut file: TraceFile,
    ) -> Result<(), RecordError> {
        let mut scribe = Box::new(Scribe::new(snapshot, default_stream));
        if let Self::Starting(early) = self {
            early.iter().for_each(|event| scribe.hear(event));
        }
        file.append(scribe.take_rows())?;
        *self = Self::Writing(scribe, file);
        Ok(())
    }

    fn hear(&mut self, event: &Event) {
        match self {
            Self::Starting(early) => early.push(event.clone()),
            Self::Writing(scribe, file) => {
                scribe.hear(event);
                // Rows after a gap would contradict those before it, so the first error is the end.
                if let Err(error) = file.append(scribe.take_rows()) {
                    tracing::warn!("{error}; the recording has stopped");
                    *self = Self::Failed(error);
                }
            }
            Self::Failed(_) | Self::Finished => {}
        }
    }
}
