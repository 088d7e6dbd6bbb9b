use strict_gpu::{Pace, Stream};

use crate::*;

#[test]
fn unordered_accesses_race_if_they_share_a_byte_and_one_writes() {
    let access = |gpu: &Gpu, writes, stream, address| {
        if writes { gpu.write(stream, address, 8) } else { gpu.read(stream, address, 8) }
    };
    for (first, second, offset, races) in [
        (true, true, 7, true),
        (true, false, 7, true),
        (false, true, 7, true),
        (false, false, 0, false),
        (true, true, 8, false),
    ] {
        let gpu = Bound::new();
        let base = mapped(1);
        access(&gpu, first, gpu.stream(), base);
        access(&gpu, second, gpu.stream(), base + offset);
        assert_eq!(gpu.take_violations().len(), usize::from(races));
    }
}

#[test]
fn only_real_edges_order_two_streams() {
    type Edge = fn(&Gpu, Stream, Stream);
    let edges: [(bool, Edge); 9] = [
        (true, |gpu, first, then| gpu.order(first, then)),
        (true, |gpu, first, then| {
            let between = gpu.stream();
            gpu.order(first, between);
            gpu.order(between, then);
        }),
        (true, |gpu, first, _| gpu.synchronize(first)),
        (true, |gpu, _, _| gpu.synchronize_device(0)),
        (true, |gpu, first, _| ok!(cuEventSynchronize(gpu.record(first).0))),
        (true, |gpu, first, _| {
            gpu.finish(first);
            ok!(cuEventQuery(gpu.record(first).0));
        }),
        (false, |gpu, first, _| gpu.finish(first)),
        (false, |gpu, first, _| assert!(!gpu.is_idle(first))),
        (false, |gpu, first, then| gpu.order(then, first)),
    ];
    for (index, (orders, edge)) in edges.into_iter().enumerate() {
        let gpu = Bound::new();
        let (base, first, then) = (mapped(1), gpu.stream(), gpu.stream());
        gpu.write(first, base, G);
        edge(&gpu, first, then);
        gpu.write(then, base, G);
        assert_eq!(gpu.take_violations().is_empty(), orders, "edge {index}");
    }
}

#[test]
fn a_write_must_follow_every_reader() {
    let gpu = Bound::new();
    let (base, [early, late, writer]) = (mapped(1), [(); 3].map(|()| gpu.stream()));
    gpu.read(early, base, G);
    gpu.read(late, base, G);
    gpu.order(late, writer);
    gpu.write(writer, base + 100, 1);
    gpu.expect_violation(&format!("declared work on stream {:#x}", early.0));
}

#[test]
fn a_destroyed_streams_work_still_races() {
    let gpu = Bound::new();
    let (base, old) = (mapped(1), gpu.stream());
    gpu.write(old, base, G);
    gpu.destroy_stream(old);
    gpu.write(gpu.stream(), base, G);
    gpu.expect_violation("race");
}

#[test]
fn aliases_are_the_same_bytes() {
    let gpu = Bound::new();
    let (base, handle, stream) = (reserve(2 * G), create(G), gpu.stream());
    map(base, G, handle);
    map(base + G, G, handle);
    gpu.fill(stream, base, G, 1);
    gpu.check(stream, base + G, G, 1);
    gpu.read(stream, base, 2 * G);
    ok!(cuMemcpyDtoDAsync_v2(base + G + 8, base, 8, stream.0));
    gpu.assert_clean();
    rejects!(gpu, 1, "overlap", cuMemcpyDtoDAsync_v2(base + G + 7, base, 8, stream.0));
    rejects!(gpu, 1, "overlap", cuMemcpyDtoDAsync_v2(base, base + 7, 8, stream.0));
    rejects!(gpu, 1, "overlap", cuMemcpyDtoDAsync_v2(base, base, 8, stream.0));
    gpu.write(gpu.stream(), base + G, 1);
    gpu.expect_violation("race");
    gpu.write(stream, base, 2 * G);
    gpu.expect_crash("overlap");
}

#[test]
fn addresses_go_only_once_the_host_has_seen_their_work_finish() {
    let gpu = Bound::new();
    gpu.set_pace(Pace::Prompt);
    let (base, stream) = (mapped(4), gpu.stream());
    gpu.read(stream, base + G - 1, G + 2);
    ok!(cuMemUnmap(base + 3 * G, G));
    gpu.assert_clean();
    gpu.order(stream, gpu.stream());
    ok!(cuMemUnmap(base + 2 * G, G));
    gpu.expect_crash("before the host has seen");
    assert_eq!(set_access(base + G, G, 0, 3), 0);
    gpu.assert_clean();
    assert_eq!(set_access(base + G, G, 0, 0), 0);
    gpu.expect_crash("before the host has seen");
    assert!(gpu.is_idle(stream));
    ok!(cuMemUnmap(base, 2 * G));
}

#[test]
fn an_idle_alias_may_go_while_the_other_is_busy() {
    let gpu = Bound::new();
    let (base, handle) = (reserve(2 * G), create(G));
    map(base, G, handle);
    map(base + G, G, handle);
    gpu.write(gpu.stream(), base, G);
    ok!(cuMemUnmap(base + G, G));
    ok!(cuCtxSynchronize());
}

#[test]
fn a_synchronous_upload_from_pageable_memory_may_be_unfinished() {
    let gpu = Bound::new();
    let (base, stream) = (mapped(1), gpu.stream());
    ok!(cuMemcpyHtoD_v2(base, get!(cuMemAllocHost_v2(4)), 4));
    gpu.read(stream, base, 4);
    gpu.assert_clean();
    ok!(cuMemcpyHtoD_v2(base + 4, [0_u8; 4].as_ptr(), 4));
    gpu.read(stream, base + 4, 4);
    gpu.expect_violation("race");
}

#[test]
fn stream_ordered_allocations_are_ordered_in_their_stream() {
    let gpu = Bound::new();
    let (owner, other) = (gpu.stream(), gpu.stream());
    let address = get!(cuMemAllocAsync(G, owner.0));
    gpu.read(other, address, 4);
    gpu.expect_violation("race");
    ok!(cuMemFreeAsync(address, owner.0));
    gpu.expect_violation("the free");
}
