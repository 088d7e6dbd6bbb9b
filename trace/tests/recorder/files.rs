//! Names, errors, and processes that fork or are killed.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use vmheap::{Config, Heap};
use vmheap_trace::{RecordError, Recorder, Trace};

use crate::{MIB, Tape};

const JOB_FOLDER: &str = "VMHEAP_TEST_JOB_FOLDER";

fn heap() -> Heap {
    Heap::sim(Config::default()).unwrap()
}

/// Runs one test of this file in a process of its own, where [`job`] gives it a recorder.
fn as_job(test: &str, folder: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &format!("files::{test}"), "--nocapture"]).env(JOB_FOLDER, folder);
    command
}

fn job() -> Option<(Heap, Recorder)> {
    let (folder, heap) = (env::var_os(JOB_FOLDER)?, heap());
    let recorder = Recorder::start(&heap, folder).unwrap();
    Some((heap, recorder))
}

fn only_trace(folder: &Path) -> Trace {
    let files: Vec<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(files.len(), 1);
    Trace::open(&files[0]).unwrap()
}

#[test]
fn the_setting_switches_it_on() {
    assert!(Recorder::if_configured(&heap()).unwrap().is_none());
    let (parent, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    let folder = parent.path().join("not/yet/there");
    config.record_dir = Some(folder.clone());
    let recorder = Recorder::if_configured(&Heap::sim(config).unwrap()).unwrap().unwrap();
    assert_eq!(recorder.path(), folder.join(format!("vmheap-{}-device0.csv", std::process::id())));
    assert!(only_trace(&folder).rows().is_empty());
}

#[test]
fn no_file_is_overwritten_and_dropping_ends_a_recording() {
    let (folder, heap) = (tempfile::tempdir().unwrap(), heap());
    let paths = [1, 2, 3].map(|size| {
        let recorder = Recorder::start(&heap, &folder).unwrap();
        drop(heap.alloc(size).unwrap());
        recorder.path().to_owned()
    });
    assert!(paths[2].to_str().unwrap().ends_with("-device0-3.csv"));
    assert_eq!(paths.map(|path| Trace::open(path).unwrap().peak_requested_bytes()), [1, 2, 3]);
}

#[test]
fn files_are_told_apart_by_host_and_rank() {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let host = host.trim();
    if let Some((heap, whole)) = job() {
        let folder = whole.path().parent().unwrap();
        assert!(folder.ends_with(format!("{host}/rank12")), "{folder:?}");
        let (ring, id) = (Recorder::keep_last(&heap, folder, 1).unwrap(), std::process::id());
        assert!(ring.path().ends_with(format!("vmheap-{host}-rank12-{id}-device0.csv")), "{ring:?}");
        for path in [whole.path(), ring.save().unwrap()] {
            assert!(
                fs::read_to_string(path)
                    .unwrap()
                    .contains(&format!(" Host {host}, rank 12, process {id}.\n"))
            );
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command =
        as_job("files_are_told_apart_by_host_and_rank", &folder.path().join("{host}/rank{rank}"));
    let output = command
        .envs([("RANK", "../x"), ("OMPI_COMM_WORLD_RANK", "12"), ("SLURM_PROCID", "1")])
        .output()
        .unwrap();
    assert!(output.status.success() && folder.path().join(host).exists(), "{output:?}");
}

#[test]
fn a_folder_that_cannot_be_made_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Recorder::start(&heap(), file.path().join("below")).unwrap_err();
    assert!(error.to_string().starts_with(&format!("cannot record to {}/below: ", file.path().display())));
}

#[test]
fn a_write_error_ends_the_recording_and_not_the_job() {
    if let Some((heap, recorder)) = job() {
        let limit = libc::rlimit { rlim_cur: 1000, rlim_max: 1000 };
        // SAFETY: both calls only change settings of this process, which runs nothing else.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
        }
        (0..1000).for_each(|_| drop(heap.alloc(MIB).unwrap()));
        assert!(recorder.save().is_err());
        let Err(RecordError::Write { error, .. }) = recorder.finish() else { panic!("no write error") };
        return assert_eq!(error.kind(), std::io::ErrorKind::FileTooLarge);
    }
    let folder = tempfile::tempdir().unwrap();
    let output = as_job("a_write_error_ends_the_recording_and_not_the_job", folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!((20..100).contains(&only_trace(folder.path()).rows().len()));
}

#[test]
fn a_killed_job_leaves_every_call_that_returned() {
    const STEPS: usize = 500;
    if let Some((heap, _recorder)) = job() {
        for step in 1..1000 * STEPS {
            drop(heap.alloc(MIB).unwrap());
            heap.mark_step();
            if step == STEPS {
                println!("far enough");
            }
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = as_job("a_killed_job_leaves_every_call_that_returned", folder.path());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("far enough")));
    child.kill().unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&child.wait().unwrap()), Some(libc::SIGKILL));
    assert!(only_trace(folder.path()).steps() as usize >= STEPS);
}

#[test]
fn a_forked_child_writes_nothing() {
    let heap = heap();
    let tape = Tape::start(&heap);
    let block = heap.alloc(MIB).unwrap();
    // SAFETY: the child takes no lock but malloc's, which is safe across a fork, and ends by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop((block, heap.alloc(MIB)));
        heap.mark_step();
        let failed = tape.recorder.save().is_ok() || tape.recorder.finish().is_err();
        drop(heap);
        // SAFETY: it may be called at any time.
        unsafe { libc::_exit(failed.into()) }
    }
    let mut status = -1;
    // SAFETY: `status` is valid for the write.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    drop(block);
    assert_eq!(tape.trace().rows().len(), 2);
}
