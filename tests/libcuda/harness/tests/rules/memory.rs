use crate::*;

#[test]
fn a_whole_life_cycle_leaves_nothing() {
    let gpu = Gpu::new();
    gpu.on_device(0, || {
        assert_eq!(get!(cuMemGetAllocationGranularity(prop(0).as_ptr(), 0)), G);
        let (base, handles) = (reserve(4 * G), [create(G), create(2 * G)]);
        ok!(cuMemMap(base, G, 0, handles[0], 0));
        ok!(cuMemMap(base + G, 2 * G, 0, handles[1], 0));
        assert_eq!(set_access(base, 3 * G, 0, 3), 0);
        let live = gpu.live();
        assert_eq!((live.handles, live.bytes, live.mappings, live.reservations), (2, 3 * G, 2, 1));
        ok!(cuMemUnmap(base, 3 * G));
        handles.into_iter().for_each(|handle| ok!(cuMemRelease(handle)));
        ok!(cuMemAddressFree(base, 4 * G));
    });
    assert_eq!((gpu.live().bytes, gpu.get("peak_bytes")), (0, 3 * G));
}

#[test]
fn reservations_are_checked_adjacent_and_capped() {
    let gpu = Bound::new();
    let mut out = 0_u64;
    rejects!(gpu, 1, "host page", cuMemAddressReserve(&raw mut out, 100, 0, 0, 0));
    rejects!(gpu, 1, "host page", cuMemAddressReserve(&raw mut out, G, 0, 100, 0));
    rejects!(gpu, 1, "power of two", cuMemAddressReserve(&raw mut out, G, 3 * G, 0, 0));
    rejects!(gpu, 1, "flags", cuMemAddressReserve(&raw mut out, G, 0, 0, 1));
    rejects!(gpu, 1, "null", cuMemGetAllocationGranularity(0, prop(0).as_ptr(), 0));
    assert_eq!(cu!(cuMemAddressReserve(&raw mut out, u64::MAX - (G - 1), 0, 0, 0)), 2);

    let (first, second) = (mapped(1), mapped(1));
    assert_eq!(second, first + G);
    assert_ne!(
        get!(cuMemAddressReserve(G, 0, first + 100 * G, 0)),
        first + 100 * G,
        "a hint is not followed"
    );
    rejects!(gpu, 1, "exactly one", cuMemAddressFree(first, 2 * G));
    rejects!(gpu, 1, "still mapped", cuMemAddressFree(first, G));

    gpu.set_address_space(4 * G);
    assert_eq!(cu!(cuMemAddressReserve(&raw mut out, 2 * G, 0, 0, 0)), 2);
    reserve(G);
}

#[test]
fn nothing_crosses_a_reservations_edge() {
    let gpu = Bound::new();
    let (first, _second, source, stream) = (mapped(1), mapped(1), mapped(2), gpu.stream());
    rejects!(gpu, 1, "edge", cuMemUnmap(first, 2 * G));
    rejects!(gpu, 1, "edge", cuMemsetD8Async(first + G - 1, 0, 2, stream.0));
    rejects!(gpu, 1, "edge", cuMemcpyDtoDAsync_v2(first, source, 2 * G, stream.0));
    assert_eq!(set_access(first, 2 * G, 0, 3), 1);
    gpu.expect_violation("edge");
    let (empty, _next) = (reserve(G), reserve(G));
    rejects!(gpu, 1, "edge", cuMemMap(empty, 2 * G, 0, create(2 * G), 0));
    gpu.read(stream, first, 2 * G);
    gpu.expect_crash("edge");
    gpu.read(stream, source, 2 * G);
}

#[test]
fn create_checks_its_properties() {
    let gpu = Bound::new();
    let mut out = 0_u64;
    let with = |index: usize, value| {
        let mut prop = prop(0);
        prop[index] = value;
        prop
    };
    rejects!(gpu, 1, "granularity", cuMemCreate(&raw mut out, G / 2, prop(0).as_ptr(), 0));
    rejects!(gpu, 1, "granularity", cuMemCreate(&raw mut out, 0, prop(0).as_ptr(), 0));
    rejects!(gpu, 1, "flags", cuMemCreate(&raw mut out, G, prop(0).as_ptr(), 1));
    rejects!(gpu, 1, "pinned", cuMemCreate(&raw mut out, G, with(0, 0).as_ptr(), 0));
    rejects!(gpu, 1, "not a device", cuMemCreate(&raw mut out, G, with(2, 0).as_ptr(), 0));
    rejects!(gpu, 1, "win32", cuMemCreate(&raw mut out, G, with(4, 8).as_ptr(), 0));
    rejects!(gpu, 101, "no device 1", cuMemCreate(&raw mut out, G, prop(1).as_ptr(), 0));
    assert_eq!(cu!(cuMemCreate(&raw mut out, G, with(1, 8).as_ptr(), 0)), 801, "no fabric handles");

    assert_eq!(get!(cuDeviceGetAttribute(110, 0)), 1);
    ok!(cuMemCreate(&raw mut out, G, with(6, 1 << 8).as_ptr(), 0));
    assert_eq!(gpu.get("rdma_handles"), 1);
    gpu.set_rdma(false);
    assert_eq!(get!(cuDeviceGetAttribute(110, 0)), 0);
    rejects!(gpu, 1, "RDMA", cuMemCreate(&raw mut out, G, with(6, 1 << 8).as_ptr(), 0));
}

#[test]
fn others_can_take_memory_below_the_total() {
    let gpu = Bound::new();
    gpu.set_memory(8 * G).set_taken_by_others(5 * G);
    create(2 * G);
    let (mut free, mut total) = (0_u64, 0_u64);
    ok!(cuMemGetInfo_v2(&raw mut free, &raw mut total));
    assert_eq!((free, total), (G, 8 * G));
    assert_eq!(cu!(cuMemCreate(&raw mut free, 2 * G, prop(0).as_ptr(), 0)), 2);
    gpu.set_taken_by_others(0);
    create(6 * G);
}

#[test]
fn only_whole_handles_are_mapped_into_empty_reserved_ranges() {
    let gpu = Bound::new();
    let (base, handle) = (reserve(8 * G), create(2 * G));
    rejects!(gpu, 1, "offset", cuMemMap(base, G, G, handle, 0));
    rejects!(gpu, 1, "flags", cuMemMap(base, 2 * G, 0, handle, 1));
    rejects!(gpu, 1, "granularity", cuMemMap(base + 4096, 2 * G, 0, handle, 0));
    rejects!(gpu, 1, "not the handle's", cuMemMap(base, G, 0, handle, 0));
    rejects!(gpu, 1, "not the handle's", cuMemMap(base, 3 * G, 0, handle, 0));
    rejects!(gpu, 1, "not reserved", cuMemMap(base + 8 * G, 2 * G, 0, handle, 0));
    rejects!(gpu, 1, "not a memory handle", cuMemMap(base, 2 * G, 0, handle + 1, 0));
    ok!(cuMemMap(base + G, 2 * G, 0, handle, 0));
    rejects!(gpu, 1, "already mapped", cuMemMap(base, 2 * G, 0, handle, 0));
    rejects!(gpu, 1, "already mapped", cuMemMap(base + 2 * G, 2 * G, 0, handle, 0));
}

#[test]
fn unmap_and_set_access_take_whole_mappings_with_no_hole() {
    let gpu = Bound::new();
    let base = reserve(5 * G);
    map(base, 2 * G, create(2 * G));
    map(base + 3 * G, G, create(G));
    for (start, bytes, words) in
        [(0, G, "only part"), (G, G, "only part"), (0, 4 * G, "hole"), (4 * G, G, "hole")]
    {
        rejects!(gpu, 1, words, cuMemUnmap(base + start, bytes));
        assert_eq!(set_access(base + start, bytes, 0, 3), 1);
        gpu.expect_violation(words);
    }
    assert_eq!(gpu.live().mappings, 2);
}

#[test]
fn each_mapping_needs_its_own_access() {
    let gpu = Bound::new();
    let (base, handle, stream) = (reserve(G), create(G), gpu.stream());
    gpu.read(stream, base, 4);
    gpu.expect_crash("not mapped");
    map(base, G, handle);
    ok!(cuMemUnmap(base, G));
    ok!(cuMemMap(base, G, 0, handle, 0));
    gpu.read(stream, base, 4);
    gpu.expect_crash("no read access");
    assert_eq!(set_access(base, G, 0, 1), 0);
    gpu.read(stream, base, 4);
    gpu.assert_clean();
    gpu.write(stream, base, 4);
    gpu.expect_crash("no write access");
    assert_eq!(set_access(base, G, 0, 2), 1);
    gpu.expect_violation("kind of access");
}

#[test]
fn peers_need_their_own_rights() {
    let gpu = Bound::new();
    gpu.set_devices(2);
    let (base, plain, peer) = (mapped(1), gpu.alloc(G), gpu.stream_on(1));
    gpu.read(peer, plain, 4);
    gpu.expect_crash("no read access");
    gpu.on_device(1, || ok!(cuCtxEnablePeerAccess(gpu.context(0), 0)));
    gpu.read(peer, plain, 4);
    gpu.assert_clean();
    gpu.read(peer, base, 4);
    gpu.expect_crash("no read access");
    assert_eq!((get!(cuDeviceCanAccessPeer(1, 0)), set_access(base, G, 1, 3)), (1, 0));
    gpu.write(peer, base, 4);
    gpu.assert_clean();

    gpu.set_peer_access(false);
    assert_eq!((get!(cuDeviceCanAccessPeer(1, 0)), set_access(base, G, 1, 3)), (0, 101));
    gpu.expect_violation("peer");
}

#[test]
fn memory_lives_while_mapped_referenced_or_exported() {
    let gpu = Bound::new();
    let base = reserve(2 * G);
    let handle = get!(cuMemCreate(G, [1_u32, 1, 1, 0, 0, 0, 0, 0].as_ptr(), 0));
    map(base, G, handle);
    ok!(cuMemRelease(handle));
    rejects!(gpu, 1, "released", cuMemRelease(handle));
    rejects!(gpu, 1, "released", cuMemMap(base + G, G, 0, handle, 0));
    assert_eq!(get!(cuMemRetainAllocationHandle(base + 5)), handle);
    let mut out = 0_u64;
    rejects!(gpu, 1, "not mapped", cuMemRetainAllocationHandle(&raw mut out, base + G));
    ok!(cuMemUnmap(base, G));
    let fd = get!(cuMemExportToShareableHandle(handle, 1, 0));
    ok!(cuMemRelease(handle));
    ok!(cuMemRelease(get!(cuMemImportFromShareableHandle(fd, 1))));
    assert_eq!(gpu.live().bytes, G);
    // SAFETY: the descriptor is ours.
    unsafe { libc::close(fd as i32) };
    eventually(|| gpu.live().bytes == 0);
    rejects!(gpu, 1, "not requested", cuMemExportToShareableHandle(&raw mut out, create(G), 1, 0));
}

#[test]
fn address_range_describes_one_mapping() {
    let _gpu = Bound::new();
    let (base, mut start, mut bytes) = (mapped(3), 0_u64, 0_u64);
    ok!(cuMemGetAddressRange_v2(&raw mut start, &raw mut bytes, base + G + 9));
    assert_eq!((start, bytes), (base + G, G));
}

#[test]
fn the_stream_ordered_pool_keeps_what_its_threshold_allows() {
    let gpu = Bound::new();
    let (stream, pool) = (gpu.stream(), get!(cuDeviceGetDefaultMemPool(0)));
    for (threshold, kept) in [(0, 0), (u64::MAX, G)] {
        ok!(cuMemPoolSetAttribute(pool, 4, &raw const threshold));
        ok!(cuMemFreeAsync(get!(cuMemAllocAsync(G, stream.0)), stream.0));
        gpu.synchronize(stream);
        let mut reserved = 0_u64;
        ok!(cuMemPoolGetAttribute(pool, 5, &raw mut reserved));
        assert_eq!((reserved, gpu.live().bytes), (kept, kept));
    }
    let address = get!(cuMemAlloc_v2(10));
    rejects!(gpu, 1, "edge", cuMemsetD8Async(address, 0, 11, stream.0));
    ok!(cuMemFree_v2(address));
    rejects!(gpu, 1, "not a live allocation", cuMemFree_v2(address));
}

#[test]
fn mappings_beyond_the_free_ones_take_memory_for_page_tables() {
    let gpu = Bound::new();
    gpu.set_memory(2 * G).set("free_mapping", G).set("mapping_cost", G / 2);
    let (base, handle, rest) = (reserve(4 * G), create(G), create(G));
    map(base, G, handle);
    assert_eq!(cu!(cuMemMap(base + G, G, 0, handle, 0)), 2);
    ok!(cuMemRelease(rest));
    map(base + G, G, handle);
    map(base + 2 * G, G, handle);
    assert_eq!(cu!(cuMemMap(base + 3 * G, G, 0, handle, 0)), 2);
    assert_eq!((get!(cuMemGetInfo_v2(0)), gpu.get("page_table_bytes"), gpu.get("bytes")), (0, G, G));
    ok!(cuMemUnmap(base + G, 2 * G));
    assert_eq!(get!(cuMemGetInfo_v2(0)), G);
}
