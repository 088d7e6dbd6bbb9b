//! Writes what a heap does as a trace.
//!
//! A recorder listens to the heap. Its [`Scribe`] turns each event into rows, which go either straight to the
//! [`TraceFile`], or into a [`Ring`] that keeps only the newest and is saved to the file when memory runs out.

mod error;
mod file;
mod past;
mod process;
mod ring;
mod scribe;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io, mem};

use parking_lot::Mutex;
use vmheap::{Error, Event, EventKind, Heap, Subscription};

pub use self::error::RecordError;
use self::file::{TraceFile, blame};
use self::process::Process;
use self::ring::{Ring, Saved};
use self::scribe::Scribe;

/// Writes a heap's calls to a file that [`Replay`](crate::Replay) can run, until it is dropped.
///
/// [`start`](Self::start) records every call, and [`keep_last`](Self::keep_last) only the newest, so that it can stay on
/// for weeks. A recorder does not keep the heap alive, and in a forked child it does nothing.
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
    Recording(Box<Recording>),
    /// Writing has failed, for this reason.
    Failed(io::Error),
    Finished,
}

struct Recording {
    scribe: Scribe,
    /// `None` if each row goes straight to the file.
    ring: Option<Ring>,
    file: TraceFile,
    /// The log has said where a failure was saved.
    has_named_file: bool,
}

impl Recorder {
    /// Starts a new file in `folder`, which is made if need be, with the blocks that are live now. Each later row goes to
    /// the operating system at once, so a killed job loses only the calls under way.
    ///
    /// The name is `vmheap-<process id>-device<number>.csv`. If that is taken it gets `-2`, and so on. In `folder`,
    /// `{host}` and `{rank}` stand for the process's own.
    pub fn start(heap: &Heap, folder: impl AsRef<Path>) -> Result<Self, RecordError> {
        Self::begin(heap, folder.as_ref(), None)
    }

    /// Keeps the newest `events` in memory, at 56 bytes each. They are written whenever a request runs out of memory,
    /// and by [`save`](Self::save) and [`finish`](Self::finish), after rows that allocate the older blocks still live.
    ///
    /// The file is `vmheap-<host>-rank<rank>-<process id>-device<number>.csv` in `folder`, without the rank if the
    /// process has none. It has no rows until the first save, and then never more than twice `events` of the job's own.
    ///
    /// ```
    /// use vmheap_trace::{Recorder, Trace};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let heap = vmheap::Heap::sim(vmheap::Config::default().with_capacity(64 << 20))?;
    /// let recorder = Recorder::keep_last(&heap, &folder, 100)?;
    /// let _weights = heap.alloc(48 << 20)?;
    /// for _ in 0..1000 {
    ///     drop(heap.alloc(4096)?);
    /// }
    /// assert!(heap.alloc(32 << 20).is_err());
    ///
    /// assert_eq!(Trace::open(recorder.path())?.peak_requested_bytes(), (48 << 20) + 4096);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn keep_last(heap: &Heap, folder: impl AsRef<Path>, events: usize) -> Result<Self, RecordError> {
        let Some(events) = NonZeroUsize::new(events) else {
            return Err(Error::InvalidArgument("a recorder must keep at least one event".into()).into());
        };
        Self::begin(heap, folder.as_ref(), Some(Ring::new(events)))
    }

    /// Starts in the heap's [`record_dir`](vmheap::Config::record_dir), which `FLAGS_vmm_record_dir` sets, if it has
    /// one. With [`record_last_events`](vmheap::Config::record_last_events) it keeps only the newest events.
    pub fn if_configured(heap: &Heap) -> Result<Option<Self>, RecordError> {
        let config = heap.config();
        match (config.record_dir, config.record_last_events) {
            (None, _) => Ok(None),
            (Some(folder), 0) => Self::start(heap, folder).map(Some),
            (Some(folder), events) => Self::keep_last(heap, folder, events).map(Some),
        }
    }

    fn begin(heap: &Heap, folder: &Path, ring: Option<Ring>) -> Result<Self, RecordError> {
        // Listening comes first, so that nothing falls between the snapshot and the first event.
        let state = Arc::new(Mutex::new(State::Starting(Vec::new())));
        let heard = state.clone();
        let listening = heap.listen(move |event| {
            let warning = heard.lock().hear(event);
            // The lock is free by now, since the log's subscriber is the user's code.
            if let Some(warning) = warning {
                tracing::warn!("{warning}");
            }
        })?;
        let scribe = Scribe::new(&heap.snapshot()?, heap.default_stream().id());

        let name = if ring.is_some() { Process::full_name } else { Process::short_name };
        let file = TraceFile::create(folder, heap, name)?;
        let path = file.path().to_owned();
        state.lock().begin(Recording { scribe, ring, file, has_named_file: false }).map_err(blame(&path))?;
        Ok(Self { path, state, process: std::process::id(), _listening: listening })
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Brings the file up to date and returns its path once it is on disk. The recording goes on.
    ///
    /// The last rows may be missing if another thread is still in a call to the heap.
    pub fn save(&self) -> Result<&Path, RecordError> {
        if self.is_in_forked_child() {
            return Err(Error::Forked.into());
        }
        match &mut *self.state.lock() {
            State::Recording(recording) => recording.save()?,
            State::Failed(error) => {
                let error = io::Error::new(error.kind(), error.to_string());
                return Err(RecordError::Write { path: self.path.clone(), error });
            }
            State::Starting(_) | State::Finished => {}
        }
        Ok(&self.path)
    }

    /// Like [`save`](Self::save), but ends the recording. If something cut it short, this returns that error.
    pub fn finish(self) -> Result<PathBuf, RecordError> {
        if !self.is_in_forked_child() {
            let state = mem::replace(&mut *self.state.lock(), State::Finished);
            match state {
                State::Recording(mut recording) => recording.save()?,
                State::Failed(error) => return Err(RecordError::Write { path: self.path, error }),
                State::Starting(_) | State::Finished => {}
            }
        }
        Ok(self.path)
    }

    /// Then the file is the parent's, and the lock's holder may not have survived the fork.
    fn is_in_forked_child(&self) -> bool {
        std::process::id() != self.process
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("path", &self.path).finish_non_exhaustive()
    }
}

impl State {
    fn begin(&mut self, mut recording: Recording) -> io::Result<()> {
        if let Self::Starting(early) = self {
            early.iter().for_each(|event| recording.scribe.hear(event));
        }
        recording.store_rows()?;
        *self = Self::Recording(Box::new(recording));
        Ok(())
    }

    /// Returns a warning for the log, if there is one.
    fn hear(&mut self, event: &Event) -> Option<String> {
        let recording = match self {
            Self::Recording(recording) => recording,
            Self::Starting(early) => {
                early.push(event.clone());
                return None;
            }
            Self::Failed(_) | Self::Finished => return None,
        };
        recording.scribe.hear(event);
        if let Some(capacity) = event.usable_capacity {
            recording.file.note_capacity_at_failure(capacity);
        }
        // Rows after a gap would contradict those before it, so the first error is the end.
        if let Err(error) = recording.store_rows() {
            let warning = format!(
                "cannot record to {}: {error}; the recording has stopped",
                recording.file.path().display()
            );
            *self = Self::Failed(error);
            return Some(warning);
        }
        if event.kind == EventKind::OutOfMemory { recording.save_after_failure() } else { None }
    }
}

impl Recording {
    fn store_rows(&mut self) -> io::Result<()> {
        let Some(ring) = &mut self.ring else { return self.file.append(self.scribe.take_rows()) };
        self.scribe.take_rows().for_each(|row| ring.push(row));
        Ok(())
    }

    fn save(&mut self) -> Result<(), RecordError> {
        if let Some(ring) = &mut self.ring {
            ring.save(&mut self.file)?;
        }
        self.file.sync()
    }

    /// Returns a warning for the log, unless this failure follows closely on one that had it. It does not wait for the
    /// disk, since the job may recover.
    fn save_after_failure(&mut self) -> Option<String> {
        match self.ring.as_mut()?.save(&mut self.file) {
            Ok(Saved::Appended) if self.has_named_file => None,
            Ok(_) => {
                self.has_named_file = true;
                Some(format!(
                    "a request ran out of memory; the events before it are in {}",
                    self.file.path().display()
                ))
            }
            Err(error) => {
                Some(format!("a request ran out of memory, and the events before it are not saved: {error}"))
            }
        }
    }
}
