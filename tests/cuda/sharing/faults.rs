//! Sharing when the other process, the handle or the driver is at fault.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use strict_gpu::{ANY_CALL, Gpu};
use vmheap::{Error, Heap, ShareHandle, SharingError};

use super::by_hand::{CLOSE, Connection, FETCH, FORGET, Listener, OPEN, fill_backlog};
use super::peer::Peer;
use super::{eventually, why_not};
use crate::rig::*;

const NOBODY: u32 = 65534;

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
fn an_exporter_with_a_full_queue_of_connections_is_waited_for_until_the_timeout() {
    let gpu = Gpu::new();
    let mut config = config(1);
    config.share_timeout = Duration::from_millis(30);
    let (hasty, (patient, stream), mut peer) = (heap_with(config), heap_of(1), Peer::new());
    let handle = peer.export(CHUNK, 1);
    peer.stop();
    fill_backlog(&handle);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| patient.import(&handle));
        // So that it finds the queue full. The test holds either way.
        thread::sleep(Duration::from_millis(50));
        let refused = hasty.import(&handle);
        peer.resume();
        assert_eq!(why_not(refused), SharingError::TimedOut(Duration::from_millis(30)));
        gpu.verify(&stream, &waiting.join().unwrap().unwrap(), 1);
    });
}

/// A handle whose exporter the test plays by hand, and a chunk's descriptor for it to send.
fn exporter_by_hand() -> (ShareHandle, Listener, OwnedFd) {
    let block = heap_of(1).0.alloc(CHUNK).unwrap();
    let (listener, handle) = Listener::like(&block.export().unwrap());
    (handle, listener, block.register().unwrap().export_chunk(0).unwrap())
}

/// The fields of the reply that grants a lease on a block of `count` whole chunks.
fn layout_of(count: u64) -> [u64; 5] {
    [0, CHUNK, count, 0, count * CHUNK]
}

#[test]
fn closing_does_not_wait_for_a_silent_exporter_until_it_is_heard_from_again() {
    let _gpu = Gpu::new();
    let (handle, listener, chunk) = exporter_by_hand();
    let mut config = config(1);
    config.share_timeout = Duration::from_secs(1);
    let heap = heap_with(config);
    thread::scope(|scope| {
        let exporter = scope.spawn(|| {
            let importer = listener.accept();
            importer.answer(OPEN, &layout_of(1), &[]);
            importer.answer(FETCH, &[0], &[chunk.as_fd()]);
            importer.answer(OPEN, &layout_of(1), &[]);
            let unanswered = importer.expect(OPEN);
            (importer, unanswered)
        });
        let [first, second] = [(); 2].map(|()| heap.import(&handle).unwrap());
        assert!(matches!(why_not(heap.import(&handle)), SharingError::TimedOut(_)));
        let (importer, unanswered) = exporter.join().unwrap();

        // Neither the import that timed out nor the first asks for an answer.
        drop(first);
        importer.expect(FORGET);
        importer.expect(FORGET);

        importer.send(&[&[unanswered, OPEN], &layout_of(1)[..]].concat(), &[]).unwrap();
        scope.spawn(|| drop(second));
        importer.answer(CLOSE, &[], &[]);
    });
}

#[test]
fn an_exporter_that_sends_the_wrong_chunks_gives_an_error_and_leaves_nothing_mapped() {
    // Of a block of two chunks one has come. Then come none, too many, or other numbers of offsets and descriptors.
    for (offsets, descriptors) in [(0, 0), (2, 2), (1, 0), (0, 1), (2, 1), (1, 2)] {
        let gpu = Gpu::new();
        let ((handle, listener, chunk), (heap, _)) = (exporter_by_hand(), heap_of(1));
        thread::scope(|scope| {
            scope.spawn(|| {
                let importer = listener.accept();
                importer.answer(OPEN, &layout_of(2), &[]);
                importer.answer(FETCH, &[0], &[chunk.as_fd()]);
                importer.answer(FETCH, &vec![0; offsets], &vec![chunk.as_fd(); descriptors]);
                importer.answer(CLOSE, &[], &[]);
            });
            assert!(why_not(heap.import(&handle)).to_string().contains("its reply makes no sense"));
        });
        drop(chunk);
        assert_empty(&gpu, &heap);
    }
}

#[test]
fn a_request_that_cannot_be_received_ends_no_lease() {
    let _gpu = Gpu::new();
    let block = heap_of(1).0.alloc(CHUNK).unwrap();
    let (handle, file) = (block.export().unwrap(), File::open("/dev/null").unwrap());
    let [with_lease, without] = [(); 2].map(|()| Connection::to(&handle));
    with_lease.send_open(1, &handle).unwrap();
    with_lease.expect(OPEN);
    for connection in [&with_lease, &without] {
        // More descriptors than the exporter has room for make its call fail.
        connection.send(&[2, CLOSE, 1], &[file.as_fd(); 64]).unwrap();
        let _ = connection.send_open(3, &handle);
    }
    assert_eq!(with_lease.expect(OPEN), 3);
    assert!(without.receive().is_empty(), "a connection with no lease is closed");
    assert_eq!(block.import_counts().unwrap().map(|it| (it.open, it.abandoned)), Some((2, 0)));
    for lease in [1, 3] {
        with_lease.send(&[4, CLOSE, lease], &[]).unwrap();
        with_lease.expect(CLOSE);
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
    let [silent, deaf, confused] = [(); 3].map(|()| Connection::to(&handle));
    // It opens a lease, asks for its first chunks, and never reads.
    deaf.send_open(1, &handle).unwrap();
    deaf.send(&[2, FETCH, 1, 0], &[]).unwrap();
    // An unknown kind, a part of a word, and the chunks of the other connection's lease.
    confused.send(&[1, 99], &[]).unwrap();
    confused.send_bytes(&[7; 3], &[]).unwrap();
    confused.send(&[2, FETCH, 1, 0], &[]).unwrap();
    assert!(String::from_utf8_lossy(&confused.receive()).contains("has not leased"));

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
    assert!(Connection::to(&block.export().unwrap()).receive().is_empty());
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
            let connection = Connection::to(&handle);
            let _ = connection.send(&[1, OPEN, 0, 0], &[]);
            connection.receive().len()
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

/// `check` may take no lock but glibc's and those that vmheap's fork handlers leave free.
fn holds_in_a_forked_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `check`, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: no precondition. It ends a child that hangs.
        unsafe { libc::alarm(20) };
        let status = i32::from(!check());
        // SAFETY: no precondition.
        unsafe { libc::_exit(status) }
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    status == 0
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
    // The child drops these, and the parent keeps them.
    let mut shared = Some((imported, registration, block, sender, receiver));
    assert!(holds_in_a_forked_child(|| {
        let (imported, registration, block, sender, receiver) = shared.take().unwrap();
        let results = [
            block.export().map(drop),
            receiver.import(&handle).map(drop),
            registration.export_chunk(0).map(drop),
        ];
        let is_refused = results.iter().all(|result| matches!(result, Err(Error::Forked)));
        drop((imported, registration, block, sender, receiver));
        is_refused && gpu.calls_after_fork() == 0
    }));
    let (imported, _, block, ..) = shared.as_ref().unwrap();
    assert_eq!(block.import_counts().unwrap().unwrap().open, 1);
    gpu.verify(&own, imported, 1);
    Peer::new().import(&handle).run("verify 1");
}

#[test]
fn a_forked_child_keeps_files_whose_numbers_sharing_once_had() {
    let _gpu = Gpu::new();
    let (heap, _) = heap_of(8);
    let block = heap.alloc(8 * CHUNK).unwrap();
    drop(heap.import(&block.export().unwrap()).unwrap());
    // Each takes the lowest number that is free.
    let files: Vec<_> = (0..32).map(|_| File::open("/dev/null").unwrap()).collect();
    let is_intact = |file: &File| file.metadata().is_ok_and(|it| it.file_type().is_char_device());
    assert!(holds_in_a_forked_child(|| files.iter().all(is_intact)));
}

#[test]
fn exit_does_not_wait_for_ever_for_a_server_that_is_stuck_in_the_driver() {
    let _gpu = Gpu::new();
    let ((heap, _), mut peer) = (heap_of(1), Peer::new());
    let imported = heap.import(&peer.export(8 * MIB, 1)).unwrap();
    peer.run("drop-heap-under-stalled-work");
    thread::scope(|scope| {
        scope.spawn(|| drop(imported));
        assert_eq!(peer.ask("exit-while-stuck"), (8 * MIB).to_string());
    });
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
