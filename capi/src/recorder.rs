//! Recording traces.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use vmheap::{Error, Heap};
use vmheap_trace::{RecordError, Recorder};

use crate::arguments::answer;
use crate::handles::{Kind, Table};
use crate::heap::{HEAPS, vmheap_heap};
use crate::status::{Failure, Result, run, vmheap_status};

/// Writes a heap's calls to a file that `vmheap replay` can run.
pub struct vmheap_recorder;

static RECORDERS: Table<vmheap_recorder, RecorderEntry> = Table::new(Kind::Recorder);

/// A recorder, with its path as C wants it.
pub(crate) struct RecorderEntry {
    recorder: Recorder,
    path: CString,
}

impl RecorderEntry {
    pub(crate) fn if_configured(heap: &Heap) -> Result<Option<Self>> {
        Ok(Recorder::if_configured(heap)?.map(Self::new))
    }

    fn new(recorder: Recorder) -> Self {
        let path = CString::new(recorder.path().as_os_str().as_bytes()).unwrap_or_default();
        Self { recorder, path }
    }

    fn save(&self) -> std::result::Result<(), RecordError> {
        self.recorder.save().map(drop)
    }
}

/// # Safety
/// `folder` is null, or a C string that stays as it is for `'a`.
unsafe fn folder_from<'a>(folder: *const c_char) -> Result<&'a OsStr> {
    if folder.is_null() {
        return Err(Failure::null("folder"));
    }
    // SAFETY: the caller vouches for the string.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(folder) }.to_bytes()))
}

/// Starts a new file in `folder`, with the blocks that are live now. `FLAGS_vmm_record_dir` does the same for
/// a heap's whole life.
///
/// # Safety
/// `folder` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_recorder_start(
    heap: *mut vmheap_heap,
    folder: *const c_char,
    recorder: Option<&mut MaybeUninit<*mut vmheap_recorder>>,
) -> vmheap_status {
    answer(recorder, || {
        // SAFETY: the caller vouches for the string.
        let folder = unsafe { folder_from(folder) }?;
        RECORDERS.insert(RecorderEntry::new(Recorder::start(&HEAPS.borrow(heap)?.heap, folder)?))
    })
}

/// Like `vmheap_recorder_start`, but keeps only the newest `events`, in memory, so that it can stay on for weeks. It writes
/// them whenever a request runs out of memory, and when it is saved or finished.
///
/// # Safety
/// `folder` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmheap_recorder_keep_last(
    heap: *mut vmheap_heap,
    folder: *const c_char,
    events: usize,
    recorder: Option<&mut MaybeUninit<*mut vmheap_recorder>>,
) -> vmheap_status {
    answer(recorder, || {
        // SAFETY: the caller vouches for the string.
        let folder = unsafe { folder_from(folder) }?;
        RECORDERS.insert(RecorderEntry::new(Recorder::keep_last(&HEAPS.borrow(heap)?.heap, folder, events)?))
    })
}

/// The file's path, valid until the recorder is finished.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_recorder_path(
    recorder: *mut vmheap_recorder,
    path: Option<&mut MaybeUninit<*const c_char>>,
) -> vmheap_status {
    answer(path, || Ok(RECORDERS.borrow(recorder)?.path.as_ptr()))
}

/// Brings the file up to date, and waits until it is on disk. The recording goes on.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_recorder_save(recorder: *mut vmheap_recorder) -> vmheap_status {
    run(|| Ok(RECORDERS.borrow(recorder)?.save()?))
}

/// Saves the recording and ends it, and fails if something cut it short. Either way the handle is gone.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_recorder_finish(recorder: *mut vmheap_recorder) -> vmheap_status {
    run(|| match RECORDERS.remove(recorder)?.save() {
        // A forked child may end its copy of the handle. The file is the parent's.
        Err(RecordError::Heap(Error::Forked)) => Ok(()),
        saved => Ok(saved?),
    })
}

/// `vmheap_recorder_save` for the recording that `FLAGS_vmm_record_dir` started. The path is valid as long as the heap.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_save_recording(
    heap: *mut vmheap_heap,
    path: Option<&mut MaybeUninit<*const c_char>>,
) -> vmheap_status {
    answer(path, || {
        let entry = HEAPS.borrow(heap)?;
        let Some(recorder) = &entry.recorder else {
            let message =
                "there is no recording to save: FLAGS_vmm_record_dir was not set when this heap was made";
            return Err(Failure::new(vmheap_status::VMHEAP_WRONG_STATE, message));
        };
        recorder.save()?;
        Ok(recorder.path.as_ptr())
    })
}
