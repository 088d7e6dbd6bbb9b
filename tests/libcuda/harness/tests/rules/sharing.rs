//! Memory and events that are shared with another process.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use strict_gpu::{Stream, on_test_driver};

use crate::*;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("peer"));
const SUCCEEDED: &str = "imported 2097152, charged 0\n";

/// The program of `peer.c`, which is killed when this is dropped.
struct Peer {
    process: Child,
    answer: String,
}

impl Peer {
    fn start(command: &mut Command) -> Self {
        let command =
            on_test_driver(command).env("STRICT_CUDA_FATAL", "1").env("STRICT_CUDA_CHECK_LEAKS", "0");
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut answer = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut answer).unwrap();
        Self { process, answer }
    }

    fn importing(handle: u64, first_device: &str) -> Self {
        // SAFETY: a successful export makes a descriptor that is the caller's.
        let descriptor =
            unsafe { OwnedFd::from_raw_fd(get!(cuMemExportToShareableHandle(handle, 1, 0)) as i32) };
        Self::start(Command::new(&*PROGRAM).env("STRICT_CUDA_FIRST_DEVICE", first_device).stdin(descriptor))
    }

    fn opening(handle: &[u8; 64]) -> Self {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(handle).unwrap();
        Self::start(Command::new(&*PROGRAM).arg("legacy").stdin(reader))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn exportable() -> [u32; 8] {
    [1, 1, 1, 0, 0, 0, 0, 0]
}

/// A large fill is kept as a pattern and a small one as bytes. The peer expects and writes both kinds.
fn write_for_peer(gpu: &Gpu, stream: Stream, address: u64) {
    ok!(strict_cuda_fill(stream.0, address, G, 7, 1));
    ok!(strict_cuda_fill(stream.0, address + 400, 40, 107, 1));
    gpu.synchronize(stream);
}

fn expect_peers_writes(gpu: &Gpu, stream: Stream, address: u64) {
    assert_eq!(
        gpu.download(stream, address + 4, 12),
        [10_u32, 1234, 12].map(u32::to_le_bytes).as_flattened()
    );
    ok!(strict_cuda_expect(stream.0, address + 12, G - 12, 12, 1));
    gpu.synchronize(stream);
    gpu.assert_clean();
}

#[test]
fn an_importer_shares_the_contents_and_keeps_the_memory_alive() {
    let gpu = Bound::new();
    let (stream, address, handle) =
        (gpu.stream(), reserve(G), get!(cuMemCreate(G, exportable().as_ptr(), 0)));
    map(address, G, handle);
    write_for_peer(&gpu, stream, address);
    assert_eq!(Peer::importing(handle, "1").answer, "error 101\n", "it does not see the device");

    let peer = Peer::importing(handle, "0");
    assert_eq!(peer.answer, SUCCEEDED);
    expect_peers_writes(&gpu, stream, address);
    ok!(cuMemUnmap(address, G));
    ok!(cuMemRelease(handle));
    assert_eq!(gpu.live().bytes, G);
    eventually(|| gpu.live().handles == 0);
    drop(peer);
    eventually(|| gpu.live().bytes == 0);
}

#[test]
fn only_exported_memory_can_be_imported() {
    let gpu = Bound::new();
    let mut out = 0_u64;
    rejects!(gpu, 1, "not exported", cuMemImportFromShareableHandle(&raw mut out, 1, 1));
    for (setting, value, attribute) in [("posix_broken", 1, 1), ("posix_handles", 0, 0)] {
        gpu.set("posix_broken", 0).set(setting, value);
        assert_eq!(get!(cuDeviceGetAttribute(103, 0)), attribute);
        assert_eq!(cu!(cuMemCreate(&raw mut out, G, exportable().as_ptr(), 0)), 801);
    }
}

#[test]
fn legacy_handles_share_only_live_memory_from_cu_mem_alloc() {
    const IS_FIT_FOR_LEGACY_IPC: u32 = 10;
    let gpu = Bound::new();
    let (stream, address, mut handle) = (gpu.stream(), get!(cuMemAlloc_v2(G)), [0_u8; 64]);
    assert_eq!(get!(cuPointerGetAttribute(IS_FIT_FOR_LEGACY_IPC, address)), 1);
    for other in [mapped(1), get!(cuMemAllocAsync(G, stream.0))] {
        assert_eq!(get!(cuPointerGetAttribute(IS_FIT_FOR_LEGACY_IPC, other)), 0);
        assert_eq!(cu!(cuIpcGetMemHandle(&raw mut handle, other)), 1);
    }
    ok!(cuIpcGetMemHandle(&raw mut handle, address));
    write_for_peer(&gpu, stream, address);

    let peer = Peer::opening(&handle);
    assert_eq!(peer.answer, SUCCEEDED);
    expect_peers_writes(&gpu, stream, address);
    rejects!(gpu, 1, "another process still has", cuMemFree_v2(address));
    assert_eq!(Peer::opening(&handle).answer, "error 400\n");
    assert_eq!(Peer::opening(&[0; 64]).answer, "error 1\n");
}

#[test]
fn only_untimed_interprocess_events_have_handles() {
    let gpu = Bound::new();
    let mut handle = [0_u8; 64];
    rejects!(gpu, 1, "timing disabled", cuEventCreate(&raw mut handle, 4));
    rejects!(
        gpu,
        1,
        "not created as interprocess",
        cuIpcGetEventHandle(&raw mut handle, get!(cuEventCreate(2)))
    );
    ok!(cuIpcGetEventHandle(&raw mut handle, get!(cuEventCreate(6))));
}
