//! Recording traces.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use vmheap_trace::{RecordError, Recorder};

use crate::arguments::answer;
use crate::heap::{heap_of, vmheap_heap};
use crate::registry;
use crate::status::vmheap_status::VMHEAP_IO_ERROR;
use crate::status::{Failure, run, vmheap_status};

/// Writes a heap's calls to a file that `vmheap replay` can run.
pub struct vmheap_recorder;

pub(crate) struct RecorderEntry {
    recorder: Recorder,
    path: CString,
}

impl From<RecordError> for Failure {
    fn from(error: RecordError) -> Self {
        match error {
            RecordError::Heap(error) => error.into(),
            other => Self::new(VMHEAP_IO_ERROR, other),
        }
    }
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
        if folder.is_null() {
            return Err(Failure::null("folder"));
        }
        // SAFETY: the caller vouches for the string.
        let folder = OsStr::from_bytes(unsafe { CStr::from_ptr(folder) }.to_bytes());
        let recorder = Recorder::start(&heap_of(heap)?, folder)?;
        let path = CString::new(recorder.path().as_os_str().as_bytes()).unwrap_or_default();
        Ok(registry::add(RecorderEntry { recorder, path }))
    })
}

/// The file's path, valid until the recorder is finished.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_recorder_path(
    recorder: *mut vmheap_recorder,
    path: Option<&mut MaybeUninit<*const c_char>>,
) -> vmheap_status {
    answer(path, || Ok(registry::lock().find(recorder)?.path.as_ptr()))
}

/// Ends the recording, and fails if something cut it short. Either way the handle is gone.
#[unsafe(no_mangle)]
pub extern "C" fn vmheap_recorder_finish(recorder: *mut vmheap_recorder) -> vmheap_status {
    run(|| Ok(registry::take(recorder)?.recorder.finish().map(drop)?))
}
