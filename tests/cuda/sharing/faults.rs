//! Sharing when the other process, the handle or the driver is at fault.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use strict_gpu::{ANY_CALL, Gpu};
use vmheap::{Error, Heap, ShareHandle, SharingError};

use super::peer::Peer;
use super::{eventually, why_not};
use crate::rig::*;

const NOBODY: u32 = 65534;

/// A connection to the test's own exporter that does not go through vmheap.
fn connect_by_hand(handle: &ShareHandle) -> OwnedFd {
    let id: String = handle.to_bytes()[24..32].iter().map(|byte| format!("{byte:02x}")).collect();
    let address = SocketAddrUnix::new_abstract_name(format!("vmheap-{id}").as_bytes()).unwrap();
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::connect(&socket, &address).unwrap();
    socket
}

fn send_words(socket: &OwnedFd, words: &[u64], rest: &[u8]) -> rustix::io::Result<usize> {
    let message: Vec<u8> =
        words.iter().flat_map(|word| word.to_le_bytes()).chain(rest.iter().copied()).collect();
    net::send(socket, &message, SendFlags::NOSIGNAL)
}

/// How long the reply is. 0 if the exporter has hung up.
fn reply_length(socket: &OwnedFd) -> usize {
    net::recv(socket, &mut [0; 512], RecvFlags::empty()).map_or(0, |(length, _)| length)
}

#[test]
fn a_handle_that_has_been_damaged_anywhere_gives_an_error() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(2);
    let block = heap.alloc(CHUNK).unwrap();
    let bytes = block.export().unwrap().to_bytes();
    for at in 0..bytes.len() {
        let mut damaged = bytes;
        damaged[at] ^= 0x40;
        let why = why_not(ShareHandle::from_bytes(&damaged).and_then(|handle| heap.import(&handle)));
        match at {
            8..24 => assert!(matches!(why, SharingError::Unreachable(_)), "{why}"),
            24..32 => assert_eq!(why, SharingError::ExporterGone),
            32..48 => assert_eq!(why, SharingError::NotExported),
            _ => assert!(matches!(why, SharingError::MalformedHandle(_)), "{why}"),
        }
        assert!(why_not(ShareHandle::from_bytes(&bytes[..at])).to_string().contains("has 128 bytes"));
    }
    drop(block);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_killed_importer_lets_go_even_if_it_has_forked() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(4);
    let heard = Arc::new(AtomicUsize::new(0));
    let (count, test) = (heard.clone(), thread::current().id());
    let _listening =
        heap.listen(move |_| _ = count.fetch_add((thread::current().id() != test).into(), Relaxed));
    let [freed, live] = [1, 2].map(|seed| gpu.stamped(heap.on(&stream), 2 * CHUNK, seed));
    let mut peer = Peer::new();
    peer.import(&freed.export().unwrap()).import(&live.export().unwrap()).run("fork");
    drop(freed);
    assert_out_of_memory(heap.alloc(CHUNK));

    peer.kill();
    eventually(|| awaiting(&heap) == 0 && live.import_counts().unwrap().unwrap().open == 0);
    assert_eq!(live.import_counts().unwrap().unwrap().abandoned, 1);
    assert_eq!(heard.load(Relaxed), 0, "the server's threads call no listener");
    drop((live, peer));
    heap.trim().unwrap();
    eventually(|| gpu.live().bytes == 0);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_dead_exporter_leaves_imports_valid_even_if_it_has_forked() {
    for is_killed in [true, false] {
        let gpu = Gpu::new();
        let ((heap, stream), (stranger, _), mut peer) = (heap_of(1), heap_of(1), Peer::new());
        let [first, second] = [1, 2].map(|seed| peer.export(3 * CHUNK, seed));
        let reservations = gpu.live().reservations;
        let imported = heap.import(&first).unwrap();
        peer.run("fork");
        if is_killed {
            peer.kill();
        } else {
            peer.run("exit");
            eventually(|| {
                matches!(stranger.import(&second), Err(Error::Sharing(SharingError::ExporterGone)))
            });
        }
        gpu.verify(&stream, &imported, 1);
        for heap in [&heap, &stranger] {
            assert_eq!(why_not(heap.import(&second)), SharingError::ExporterGone);
        }
        drop(imported);
        assert_eq!((gpu.get("imported_bytes"), gpu.live().reservations), (0, reservations));
    }
}

#[test]
fn a_stopped_exporter_gives_a_timeout_and_catches_up_by_itself_when_it_resumes() {
    for kept in [0, 1] {
        let gpu = Gpu::new();
        let mut config = config(1);
        config.share_timeout = Duration::from_secs(1);
        let (heap, mut peer) = (heap_with(config), Peer::new());
        let [early, late] = [1, 2].map(|seed| peer.export(8 * MIB, seed));
        // More closes than the socket holds.
        let mut imports: Vec<_> = (0..400).map(|_| heap.import(&early).unwrap()).collect();

        peer.stop();
        assert_eq!(why_not(heap.import(&late)), SharingError::TimedOut(Duration::from_secs(1)));
        imports.truncate(kept);
        peer.resume();
        eventually(|| peer.ask("open-and-abandoned") == format!("({kept}, 0)"));
        // The late answer is not taken for this import's.
        gpu.verify(heap.default_stream(), &heap.import(&early).unwrap(), 1);
    }
}

#[test]
fn importers_that_stall_or_talk_nonsense_hold_up_nobody() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(40);
    let block = gpu.stamped(heap.on(&stream), 40 * CHUNK, 1);
    let handle = block.export().unwrap();
    let mut stopped = Peer::new();
    stopped.import(&handle).stop();
    let [silent, deaf, confused] = [(); 3].map(|()| connect_by_hand(&handle));
    // It opens a lease, asks for its first chunks, and never reads.
    send_words(&deaf, &[1, 1], &handle.to_bytes()[32..48]).unwrap();
    send_words(&deaf, &[2, 2, 1, 0], &[]).unwrap();
    // An unknown kind, a part of a word, and the chunks of the other connection's lease.
    send_words(&confused, &[1, 99], &[]).unwrap();
    send_words(&confused, &[], &[7; 3]).unwrap();
    send_words(&confused, &[2, 2, 1, 0], &[]).unwrap();
    let mut reply = [0; 512];
    net::recv(&confused, &mut reply, RecvFlags::empty()).unwrap();
    assert!(String::from_utf8_lossy(&reply).contains("has not leased"));

    Peer::new().import(&handle).run("verify 1");
    eventually(|| block.import_counts().unwrap().unwrap().open == 2);
    drop((block, silent, confused));
    stopped.resume();
    stopped.run("verify 1").run("close");

    // Its process, which is this one, lives on. So its kernels might too, and the lease is not ended at once.
    drop(deaf);
    thread::sleep(Duration::from_millis(100));
    assert_eq!(awaiting(&heap), 40 * CHUNK);
    eventually(|| awaiting(&heap) == 0);
    assert_empty(&gpu, &heap);
}

#[test]
fn a_silent_connection_with_no_lease_is_closed() {
    let _gpu = Gpu::new();
    let mut config = config(1);
    config.share_timeout = Duration::from_millis(10);
    let block = heap_with(config).alloc(CHUNK).unwrap();
    assert_eq!(reply_length(&connect_by_hand(&block.export().unwrap())), 0);
}

#[test]
fn each_side_refuses_another_user() {
    if !rustix::process::geteuid().is_root() {
        return println!("skipped: only root can become another user");
    }
    let _gpu = Gpu::new();
    let block = heap_of(1).0.alloc(CHUNK).unwrap();
    let handle = block.export().unwrap();
    Peer::new()
        .import(&handle)
        .run("close")
        .run(&format!("become {NOBODY}"))
        .fails_to_import(&handle, "another user");

    // An importer that leaves its own check out is refused by the exporter's.
    for (user, is_answered) in [(0, true), (NOBODY, false)] {
        let ask = move || {
            // SAFETY: no precondition. The bare system call changes this thread's user alone.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, user, -1) }, 0);
            let socket = connect_by_hand(&handle);
            let _ = send_words(&socket, &[1, 1], &[0; 16]);
            reply_length(&socket)
        };
        assert_eq!(thread::spawn(ask).join().unwrap() > 0, is_answered);
    }
}

#[test]
fn running_out_of_descriptors_is_an_error_on_either_side() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(40);
    let block = gpu.stamped(heap.on(&stream), 40 * CHUNK, 1);
    let mut peer = Peer::new();
    let theirs = peer.export(16 * 8 * MIB, 2);
    peer.run("limit-files 16").fails_to_import(&block.export().unwrap(), "ulimit -n");
    assert!(
        matches!(why_not(heap.import(&theirs)), SharingError::ExporterFailed(why) if why.contains("ulimit -n"))
    );
    assert_eq!(peer.ask("awaiting-after-free"), "0");
    drop(block);
    assert_empty(&gpu, &heap);
}

#[test]
fn each_call_of_sharing_a_block() {
    // More than one batch of descriptors.
    const CHUNKS: u64 = 17;
    for (filter, code) in [(ANY_CALL, UNKNOWN_ERROR), ("cuMem*", OUT_OF_MEMORY)] {
        for nth in 1.. {
            let gpu = Gpu::new();
            let ((sender, stream), (receiver, own)) = (heap_of(CHUNKS), heap_of(1));
            let block = gpu.stamped(sender.on(&stream), CHUNKS * CHUNK, 1);
            let share = || receiver.import(&block.export()?).map(|imported| gpu.verify(&own, &imported, 1));
            gpu.fail_nth(filter, nth, code);
            let result = share();
            gpu.stop_failing();
            if gpu.failures_injected() == 0 {
                assert!(result.is_ok() && nth > 4 * CHUNKS, "{result:?}");
                break;
            }
            println!("call {nth} of {filter}: {result:?}");
            assert!(matches!(
                result,
                Ok(())
                    | Err(Error::Driver(_)
                        | Error::OutOfMemory(_)
                        | Error::Sharing(SharingError::ExporterFailed(_)))
            ));
            share().unwrap();
            drop((block, receiver));
            assert_empty(&gpu, &sender);
        }
    }
}

#[test]
fn an_importer_whose_context_is_lost_still_lets_go() {
    let gpu = Gpu::new();
    let ((heap, _), mut peer) = (heap_of(1), Peer::new());
    let handle = peer.export(CHUNK, 1);
    let imported = heap.import(&handle).unwrap();
    gpu.lose_context();
    drop(imported);
    assert!(matches!(heap.import(&handle), Err(Error::ContextLost(_))));
    assert_eq!(peer.ask("awaiting-after-free"), "0");
}

#[test]
fn a_heap_that_goes_with_a_close_put_off_waits_for_the_device() {
    let gpu = Gpu::new();
    let ((heap, stream), mut peer) = (heap_of(1), Peer::new());
    let imported = heap.import(&peer.export(CHUNK, 1)).unwrap();
    gpu.verify(&stream, &imported, 1);
    gpu.fail_nth("cuCtxSynchronize", 1, UNKNOWN_ERROR);
    drop(imported);
    assert_eq!(peer.ask("awaiting-after-free"), CHUNK.to_string());
    drop(heap);
    assert_eq!(peer.ask("awaiting-after-free"), "0");
}

#[test]
fn a_forked_child_neither_shares_nor_disturbs() {
    let gpu = Gpu::new();
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let mut config = config(2);
    config.share_dir = Some(folder.path().into());
    let (sender, (receiver, own)): (Heap, _) = (heap_with(config), heap_of(1));
    let block = gpu.stamped(sender.on(sender.default_stream()), CHUNK, 1);
    let (handle, registration) = (block.export().unwrap(), block.register().unwrap());
    let imported = receiver.import(&handle).unwrap();
    // SAFETY: the child takes no lock but glibc's and those that vmheap's fork handlers leave free.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: no precondition. It ends a child that hangs.
        unsafe { libc::alarm(20) };
        let results = [
            block.export().map(drop),
            receiver.import(&handle).map(drop),
            registration.export_chunk(0).map(drop),
        ];
        let is_refused = results.iter().all(|result| matches!(result, Err(Error::Forked)));
        drop((imported, registration, block, sender, receiver));
        // SAFETY: no precondition.
        unsafe { libc::_exit(i32::from(!is_refused || gpu.calls_after_fork() > 0)) }
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!((status, block.import_counts().unwrap().unwrap().open), (0, 1));
    gpu.verify(&own, &imported, 1);
    Peer::new().import(&handle).run("verify 1");
}

#[test]
fn at_exit_the_server_finishes_its_driver_calls_and_begins_no_more() {
    let _gpu = Gpu::new();
    let ((heap, _), mut peer) = (heap_of(1), Peer::new());
    let imported = heap.import(&peer.export(8 * MIB, 1)).unwrap();
    peer.run("drop-heap-under-stalled-work");
    let of_second_heap = peer.export(16 * MIB, 2);
    thread::scope(|scope| {
        scope.spawn(|| drop(imported));
        assert_eq!(peer.ask("exit-slowly"), (16 * MIB).to_string());
    });
    assert!(why_not(heap.import(&of_second_heap)).to_string().contains("its process is ending"));
}
