//! Exporting and importing blocks. Where one process will do, a second heap of this one imports: the driver then sees
//! races between the two sides.

mod by_hand;
mod faults;
mod peer;

use std::os::unix::fs::PermissionsExt;
use std::thread;
use std::time::{Duration, Instant};

use strict_gpu::Gpu;
use vmheap::{Config, Error, Heap, Imported, ShareHandle, SharingError, Sleep, Stream};

use self::peer::{Peer, to_hex};
use crate::rig::*;

impl Memory for Imported {
    fn range(&self) -> (u64, u64) {
        (self.address(), self.size())
    }
}

#[track_caller]
fn why_not<T: std::fmt::Debug>(result: vmheap::Result<T>) -> SharingError {
    match result {
        Err(Error::Sharing(why)) => why,
        other => panic!("{other:?}"),
    }
}

/// For what another thread or process does in its own time.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came to hold");
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn another_process_reads_and_writes_a_block_while_the_heap_defragments() {
    let gpu = Gpu::new();
    let (heap, stream) = heap_of(8);
    let [a, shared, c, _d] = [1, 2, 3, 4].map(|seed| gpu.stamped(heap.on(&stream), 2 * CHUNK, seed));
    let mut peer = Peer::new();
    peer.import(&shared.export().unwrap()).run("verify 2");

    drop((a, c));
    let large = gpu.stamped(heap.on(&stream), 4 * CHUNK, 5);
    assert!(heap.work().remapped_bytes > 0);
    peer.run("verify 2").run("stamp 6").run("close");
    gpu.verify(&stream, &shared, 6);
    gpu.verify(&stream, &large, 5);
    drop((shared, large, _d));
    assert_empty(&gpu, &heap);
}

#[test]
fn sixteen_gibibytes_and_a_thousand_blocks_travel_within_few_descriptors() {
    let gpu = Gpu::new();
    let (mut sender, mut receiver) = (Peer::new(), Peer::new());
    for peer in [&mut sender, &mut receiver] {
        peer.run("limit-files 64");
    }
    receiver.import(&sender.export(16 * GIB, 1)).run("verify 1");
    for seed in 0..1000 {
        receiver.import(&sender.export(4 * KIB, seed)).run(&format!("verify {seed}"));
    }
    assert_eq!(sender.ask("awaiting-after-free"), (16 * GIB + 4000 * KIB).to_string());
    receiver.run("close");
    assert_eq!(sender.ask("awaiting-after-free"), "0");
    drop(gpu);
}

#[test]
fn imports_from_two_exporters_in_turn_take_few_descriptors() {
    let gpu = Gpu::new();
    let blocks = [1, 2].map(|seed| {
        let (heap, stream) = heap_of(1);
        gpu.stamped(heap.on(&stream), KIB, seed)
    });
    let mut receiver = Peer::new();
    receiver.run("limit-files 32");
    for _ in 0..20 {
        for (block, seed) in blocks.iter().zip(1..) {
            receiver.import(&block.export().unwrap()).run(&format!("verify {seed}"));
        }
    }
}

#[test]
fn the_receiver_reserves_what_it_maps_and_small_blocks_share_a_mapping() {
    let gpu = Gpu::new();
    let ((sender, stream), (receiver, own)) = (heap_of(8), heap_of(1));
    let small = [1, 2, 3].map(|seed| gpu.stamped(sender.on(&stream), 1000, seed));
    let _before = sender.alloc(CHUNK + MIB).unwrap();
    let straddling = gpu.stamped(sender.on(&stream), CHUNK, 4);
    let (addresses, mappings) = (gpu.get("reserved_addresses"), gpu.live().mappings);

    let blocks = small.iter().chain([&straddling]);
    let mut imports: Vec<_> =
        blocks.map(|block| receiver.import(&block.export().unwrap()).unwrap()).collect();
    assert_eq!((gpu.get("reserved_addresses") - addresses, gpu.live().mappings - mappings), (3 * CHUNK, 3));
    assert_eq!((gpu.calls("cuMemImportFromShareableHandle"), receiver.memory_reserved()), (3, 0));

    // The mapping is still shared after one of its imports has gone.
    drop(imports.remove(0));
    imports.insert(0, receiver.import(&small[0].export().unwrap()).unwrap());
    assert_eq!(gpu.live().mappings - mappings, 3);
    while !imports.is_empty() {
        for (imported, seed) in imports.iter().rev().zip((1..=4).rev()) {
            gpu.verify(&own, imported, seed);
        }
        drop(imports.remove(0));
    }
    assert_eq!((gpu.get("reserved_addresses"), gpu.live().mappings), (addresses, mappings));
}

#[test]
fn a_block_that_is_freed_while_imported_keeps_its_memory_until_the_importer_has_finished() {
    let gpu = Gpu::new();
    let ((sender, stream), (receiver, own)) = (heap_of(2), heap_of(1));
    // They share a mapping, so closing one of them unmaps nothing.
    let [block, neighbour] = [1, 2].map(|seed| gpu.stamped(sender.on(&stream), 4 * KIB, seed));
    let (address, handle) = (block.address(), block.export().unwrap());
    let (imported, _other) =
        (receiver.import(&handle).unwrap(), receiver.import(&neighbour.export().unwrap()));
    drop(block);
    assert_eq!((awaiting(&sender), why_not(receiver.import(&handle))), (4 * KIB, SharingError::NotExported));
    let _next = gpu.stamped(sender.on(&stream), 4 * KIB, 3);
    gpu.verify(&own, &imported, 1);

    drop(imported);
    assert_eq!(gpu.stamped(sender.on(&stream), 4 * KIB, 4).address(), address);
}

#[test]
fn an_import_outlives_both_heaps_handles() {
    let gpu = Gpu::new();
    let ((sender, stream), (receiver, own)) = (heap_of(2), heap_of(1));
    let block = gpu.stamped(sender.on(&stream), CHUNK, 1);
    let handle = block.export().unwrap();
    let imported = receiver.import(&handle).unwrap();
    drop((block, sender, receiver));
    gpu.verify(&own, &imported, 1);
    drop(imported);
    assert_eq!((gpu.live().bytes, gpu.live().reservations), (0, 0));
    assert_eq!(why_not(heap_of(1).0.import(&handle)), SharingError::ExporterGone);
}

#[test]
fn handles_are_equal_for_one_export_and_never_recur() {
    let _gpu = Gpu::new();
    let (heap, stream) = heap_of(2);
    let mut handles = Vec::new();
    for _ in 0..3 {
        let raw = heap.raw(heap.on(&stream).alloc_raw(CHUNK).unwrap());
        assert_eq!(raw.import_counts().unwrap(), None);
        let first = raw.export().unwrap();
        assert_eq!(raw.export().unwrap(), first);
        let imported = heap.import(&first).unwrap();
        assert_eq!(raw.import_counts().unwrap().map(|it| (it.open, it.abandoned)), Some((1, 0)));
        raw.withdraw_export().unwrap();
        assert_eq!(why_not(heap.import(&first)), SharingError::NotExported);
        handles.extend([first, raw.export().unwrap()]);
        drop(imported);
        assert_eq!(raw.import_counts().unwrap(), Some(Default::default()));
        raw.free().unwrap();
        assert!(matches!(raw.export(), Err(Error::UnknownAddress(_))));
    }
    assert_eq!((awaiting(&heap), std::collections::HashSet::<_>::from_iter(&handles).len()), (0, 6));
    assert!(handles.iter().all(|handle| why_not(heap.import(handle)) == SharingError::NotExported));
    assert!(
        matches!(heap.alloc(0).unwrap().export(), Err(Error::InvalidArgument(why)) if why.contains("empty"))
    );
}

#[test]
fn exporting_waits_for_the_blocks_work() {
    for way in ["own stream", "record_stream", "finish_on"] {
        let gpu = Gpu::new();
        let ((sender, stream), (receiver, own)) = (heap_of(2), heap_of(1));
        let (block, other) = (sender.alloc(CHUNK).unwrap(), sender.new_stream().unwrap());
        gpu.stamp(if way == "own stream" { &stream } else { &other }, &block, 1);
        match way {
            "record_stream" => block.record_stream(&other).unwrap(),
            "finish_on" => block.finish_on(&other).unwrap(),
            _ => {}
        }
        gpu.verify(&own, &receiver.import(&block.export().unwrap()).unwrap(), 1);
    }
}

#[test]
fn under_pytorchs_rules_only_a_movable_block_is_waited_for() {
    let gpu = Gpu::new();
    let mut config = config(2);
    config.pytorch_semantics = true;
    let heap = heap_with(config);
    let block = gpu.stamped(heap.on(heap.default_stream()), CHUNK, 1);
    block.export().unwrap();
    assert!(!gpu.is_idle(raw(heap.default_stream())));

    // No event of the program's can follow a copy that the heap has made.
    heap.alloc_movable(CHUNK).unwrap().export().unwrap();
    assert!(gpu.is_idle(raw(heap.default_stream())));
}

#[test]
fn an_exported_block_does_not_move() {
    let gpu = Gpu::new();
    let ((heap, stream), (receiver, own)) = (heap_of(2), heap_of(1));
    let [a, hole, b] = [1, 2, 3].map(|seed| gpu.stamped_movable(heap.on(&stream), MIB, seed));
    drop(hole);
    let handles = [&a, &b].map(|block| block.export().unwrap());
    assert_out_of_memory(heap.alloc(CHUNK));
    let imports = handles.map(|handle| receiver.import(&handle).unwrap());
    assert_eq!(a.import_counts().unwrap().map(|it| it.open), Some(1));
    [&a, &b].iter().for_each(|block| block.withdraw_export().unwrap());
    assert_out_of_memory(heap.alloc(CHUNK));
    gpu.verify(&own, &imports[1], 3);
    drop(imports);
    heap.alloc(CHUNK).unwrap();
}

#[test]
fn a_pool_sleeps_only_while_nothing_of_it_is_imported() {
    let gpu = Gpu::new();
    let ((heap, stream), (receiver, own)) = (heap_of(4), heap_of(1));
    let pool = heap.new_pool().unwrap();
    let block = gpu.stamped(pool.on(&stream), CHUNK, 1);
    let handle = block.export().unwrap();
    let imported = receiver.import(&handle).unwrap();
    assert!(
        matches!(pool.sleep(Sleep::SaveContents), Err(Error::InvalidArgument(why)) if why.contains("imported"))
    );
    drop(imported);

    pool.sleep(Sleep::SaveContents).unwrap();
    assert_eq!(gpu.live().bytes, 0);
    assert!(why_not(receiver.import(&handle)).to_string().contains("the pool is asleep"));
    assert!(matches!(block.export(), Err(Error::PoolAsleep)));
    pool.wake().unwrap();
    gpu.verify(&own, &receiver.import(&handle).unwrap(), 1);
}

#[test]
fn an_import_that_is_dropped_in_a_capture_is_closed_afterwards() {
    for pytorch_semantics in [false, true] {
        let gpu = Gpu::new();
        let mut config = config(2);
        config.pytorch_semantics = pytorch_semantics;
        let ((sender, stream), receiver) = (heap_of(2), heap_with(config));
        let (own, pool) = (receiver.new_stream().unwrap(), receiver.new_pool().unwrap());
        let block = gpu.stamped(sender.on(&stream), CHUNK, 1);
        let (handle, unshared) = (block.export().unwrap(), receiver.alloc(CHUNK).unwrap());
        let open_imports = || block.import_counts().unwrap().unwrap().open;
        let _graph = gpu.capture(&pool, &own, || {
            gpu.verify(receiver.default_stream(), &receiver.import(&handle).unwrap(), 1);
            assert_eq!(open_imports(), 1);
            if !pytorch_semantics {
                assert!(matches!(unshared.export(), Err(Error::CaptureOpen(_))));
                assert_eq!(unshared.import_counts().unwrap(), None);
            }
        });
        assert_eq!(open_imports(), u64::from(pytorch_semantics));
        receiver.trim().unwrap();
        assert_eq!(open_imports(), 0);
    }
}

#[test]
fn the_gpu_is_found_whatever_its_number_in_the_other_process() {
    let gpu = Gpu::new();
    gpu.set_devices(2);
    let heap = Heap::cuda(Stream::cuda(1).unwrap(), config(2)).unwrap();
    let block = gpu.stamped(heap.on(heap.default_stream()), CHUNK, 1);
    let handle = block.export().unwrap();
    let device = format!("device {}", to_hex(&handle));

    let mut renumbered = Peer::new();
    assert_eq!(renumbered.run("set first_device 1").ask(&device), "0");
    renumbered.import(&handle).run("verify 1");

    let mut neighbour = Peer::new();
    assert_eq!(neighbour.run("set devices 2").ask(&device), "1");
    neighbour
        .import(&handle)
        .run("verify 1")
        .run("set peer_access 0")
        .fails_to_import(&handle, "no peer access");

    Peer::new().fails_to_import(&handle, "CUDA_VISIBLE_DEVICES");
}

#[test]
fn a_heaps_peers_reach_its_earlier_and_later_imports() {
    let gpu = Gpu::new();
    gpu.set_devices(2);
    let ((sender, stream), (receiver, _), other_gpu) = (heap_of(2), heap_of(1), Stream::cuda(1).unwrap());
    let blocks = [1, 2].map(|seed| gpu.stamped(sender.on(&stream), CHUNK, seed));
    let earlier = receiver.import(&blocks[0].export().unwrap()).unwrap();
    receiver.allow_peer(1).unwrap();
    let later = receiver.import(&blocks[1].export().unwrap()).unwrap();
    gpu.verify(&other_gpu, &earlier, 1);
    gpu.verify(&other_gpu, &later, 2);
    other_gpu.synchronize().unwrap();
}

#[test]
fn containers_meet_in_a_folder_that_each_may_know_by_another_path() {
    let gpu = Gpu::new();
    let root = tempfile::tempdir_in("/tmp").unwrap();
    let [folder, moved] = ["here", "there"].map(|name| root.path().join(name));
    let mut config = config(2);
    config.share_dir = Some(folder.clone());
    let heap = heap_with(config.clone());
    let block = gpu.stamped(heap.on(heap.default_stream()), CHUNK, 1);
    assert!(why_not(block.export()).to_string().contains("cannot listen in FLAGS_vmm_share_dir="));
    std::fs::create_dir(&folder).unwrap();
    let handle = block.export().unwrap();
    Peer::new().import(&handle).run("verify 1");
    let socket = folder.read_dir().unwrap().next().unwrap().unwrap();
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600, "only its user may connect");

    std::fs::rename(&folder, &moved).unwrap();
    Peer::new().fails_to_import(&handle, "FLAGS_vmm_share_dir");
    let mut peer = Peer::with_flags(&[("FLAGS_vmm_share_dir", moved.to_str().unwrap())]);
    peer.import(&handle).run("verify 1").run("close").export(CHUNK, 2);
    assert_eq!(moved.read_dir().unwrap().count(), 2);
    peer.run("exit");
    drop(peer);
    std::fs::rename(&moved, &folder).unwrap();
    drop((block, heap));
    assert_eq!(folder.read_dir().unwrap().count(), 0, "exiting, and dropping a heap, remove its socket");

    config.share_dir = Some(folder.join("x".repeat(80)));
    assert!(why_not(heap_with(config).alloc(1).unwrap().export()).to_string().contains("at most 80 bytes"));
}

#[test]
fn a_heap_whose_chunks_cannot_be_exported_works_and_says_so() {
    for (way, words) in
        [("flag", "FLAGS_vmm_exportable"), ("posix_handles", "driver"), ("posix_broken", "driver")]
    {
        let gpu = Gpu::new();
        let mut config = config(2);
        match way {
            "flag" => config.exportable = false,
            _ => _ = gpu.set(way, u8::from(way == "posix_broken")),
        }
        let block = heap_with(config).alloc(CHUNK).unwrap();
        assert_eq!(gpu.get("rdma_handles"), 1, "the other property is kept");
        assert!(matches!(why_not(block.export()), SharingError::NotExportable(why) if why.contains(words)));
        assert!(matches!(why_not(block.register().unwrap().export_chunk(0)), SharingError::NotExportable(_)));
    }
}

#[test]
fn a_chunk_that_is_refused_its_handle_type_later_goes_without() {
    let gpu = Gpu::new();
    let (heap, _) = heap_of(2);
    gpu.set("posix_broken", 1);
    let plain = heap.alloc(CHUNK).unwrap();
    gpu.set("posix_broken", 0);
    heap.alloc(CHUNK).unwrap().export().unwrap();
    assert!(matches!(why_not(plain.export()), SharingError::NotExportable(_)));
    drop(plain);
    assert_empty(&gpu, &heap);
    heap.alloc(2 * CHUNK).unwrap().export().unwrap();
}

#[test]
fn a_host_heaps_import_is_read_and_written_through_its_pointer() {
    // The tests that fork or count on descriptors' numbers must not run beside this one.
    let _gpu = Gpu::new();
    let [sender, receiver] = [(); 2].map(|()| Heap::host(config(2)).unwrap());
    let (_before, mut block) = (sender.alloc(KIB).unwrap(), sender.alloc(4).unwrap());
    block.write(0, b"ping").unwrap();
    let imported = receiver.import(&block.export().unwrap()).unwrap();
    assert_eq!((imported.as_ptr() as u64, imported.size()), (imported.address(), 4));
    // SAFETY: it is four bytes of host memory, which nobody else is using.
    assert_eq!(&unsafe { imported.as_ptr().cast::<[u8; 4]>().replace(*b"pong") }, b"ping");
    let mut bytes = [0; 4];
    block.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"pong");
}

#[test]
fn memory_is_imported_only_by_its_own_kind_of_heap() {
    let _gpu = Gpu::new();
    let heaps = [heap_of(2).0, Heap::host(config(2)).unwrap(), Heap::sim(Config::default()).unwrap()];
    let blocks = heaps.each_ref().map(|heap| heap.alloc(CHUNK).unwrap());
    assert!(matches!(why_not(blocks[2].export()), SharingError::NotExportable(_)));
    for (from, block) in blocks[..2].iter().enumerate() {
        let handle: ShareHandle = block.export().unwrap();
        for (to, heap) in heaps.iter().enumerate() {
            match heap.import(&handle) {
                Ok(_) => assert_eq!(from, to),
                error => assert!(from != to && matches!(why_not(error), SharingError::Unreachable(_))),
            }
        }
    }
}
