//! The driver in a process of its own: the environment, the exit status and fork.

use std::process::Command;

use strict_gpu::{EXIT_VIOLATION, on_test_driver};

use crate::*;

#[test]
fn a_c_program_is_configured_by_its_environment_and_judged_at_exit() {
    let program = compile("client");
    for (action, setting, status, words) in [
        ("clean", ("MEMORY", "3GiB"), 0, "3221225472 bytes"),
        ("clean", ("DEVICES", "0"), 100, ""),
        ("clean", ("FAIL", "cuStreamCreate:1:2"), 2, ""),
        ("clean", ("MEMROY", "1"), EXIT_VIOLATION, "no setting"),
        ("race", ("PACE", "prompt"), EXIT_VIOLATION, "violation in strict_cuda_access: race"),
        ("race", ("PACE", "slow"), EXIT_VIOLATION, "bytes"),
        ("leak", ("CHECK_LEAKS", "1"), EXIT_VIOLATION, "leaked allocations=1"),
        ("leak", ("CHECK_LEAKS", "0"), 0, "late call gave 0"),
        ("leak", ("SHUT_DOWN_AT_EXIT", "1"), 0, "late call gave 4"),
    ] {
        let mut command = Command::new(&program);
        let output = on_test_driver(&mut command)
            .arg(action)
            .env(format!("STRICT_CUDA_{}", setting.0), setting.1)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.code() == Some(status) && text.contains(words),
            "{action} {setting:?}: {:?} {text}",
            output.status
        );
    }
}

#[test]
fn a_forked_child_is_refused() {
    let gpu = Bound::new();
    let mut status = 0;
    // SAFETY: the child takes no lock of ours, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = [cu!(cuInit(0)), cu!(cuCtxSynchronize())] == [3, 3] && gpu.calls_after_fork() == 2;
        // SAFETY: no precondition.
        unsafe { libc::_exit(i32::from(!refused)) }
    }
    // SAFETY: the pointer is to a local.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    ok!(cuCtxSynchronize());
}
