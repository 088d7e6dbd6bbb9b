use crate::*;

#[test]
fn new_memory_is_junk_even_when_reused() {
    let gpu = Bound::new();
    let (base, stream) = (reserve(G), gpu.stream());
    for _ in 0..2 {
        let handle = create(G);
        map(base, G, handle);
        assert!(!gpu.download(stream, base + 3, 4096).contains(&0));
        ok!(cuMemsetD8Async(base, 0, G, stream.0));
        assert_eq!(gpu.download(stream, base + 3, 9), [0; 9]);
        ok!(cuMemUnmap(base, G));
        ok!(cuMemRelease(handle));
    }
}

#[test]
fn contents_follow_the_handle() {
    let gpu = Bound::new();
    let (base, handles, stream) = (reserve(4 * G), [create(G), create(G)], gpu.stream());
    for (index, handle) in [handles[0], handles[1], handles[1], handles[0]].into_iter().enumerate() {
        map(base + index as u64 * G, G, handle);
    }
    gpu.upload(stream, base + G - 2, b"seam");
    assert_eq!([gpu.peek(base + 4 * G - 2, 2), gpu.peek(base + 2 * G, 2)], [b"se", b"am"]);
    assert_eq!(gpu.physical(base + 1), gpu.physical(base + 3 * G + 1));
    assert_ne!(gpu.physical(base), gpu.physical(base + G));
    assert_eq!(gpu.physical(base + 4 * G), None);
}

#[test]
fn device_addresses_are_host_addresses() {
    let gpu = Bound::new();
    let (base, stream) = (mapped(2), gpu.stream());
    gpu.fill(stream, base, 2 * G, 77);
    ok!(strict_cuda_materialize(base, 2 * G));
    // SAFETY: the range is mapped and materialised.
    assert_eq!(unsafe { (base as *mut u32).replace(78) }, 77);
    gpu.check(stream, base, 2 * G, 77);
    gpu.expect_violation("1 words differ; byte 0 is 0x4e, not 0x4d");
}

#[test]
fn seventy_gib_are_filled_copied_and_checked_without_ram() {
    let gpu = Bound::new();
    let (base, stream, half) = (reserve(320 * GIB), gpu.stream(), 35 * GIB);
    (0..70 * 64).rev().for_each(|chunk| map(base + chunk * 8 * G, 8 * G, create(8 * G)));
    gpu.fill(stream, base + 1, half - 1, 5);
    ok!(cuMemcpyDtoDAsync_v2(base + half, base + 1, half - 1, stream.0));
    gpu.check(stream, base + half, half - 1, 5);
    gpu.assert_clean();
    gpu.check(stream, base + half + 512, G, 5);
    gpu.expect_violation("wrong contents");

    let is_ours = |fd: &std::path::PathBuf| {
        fd.read_link().is_ok_and(|to| to.to_string_lossy().contains("memfd:strict"))
    };
    let file = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).find(is_ours);
    assert_eq!(std::os::unix::fs::MetadataExt::blocks(&file.unwrap().metadata().unwrap()), 0);
}

#[test]
fn random_writes_and_copies_agree_with_plain_bytes() {
    const BYTES: usize = 512 << 10;
    let gpu = Bound::new();
    let granule = 64 << 10;
    gpu.set_granularity(granule);
    let (base, stream) = (reserve(BYTES as u64), gpu.stream());
    [3, 0, 1, 7, 5, 6, 2, 4]
        .into_iter()
        .for_each(|slot| map(base + slot * granule, granule, create(granule)));
    let mut model = gpu.peek(base, BYTES);
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    for round in 0..300 {
        let len = [below(9), below(BYTES / 3)][below(2)];
        let (to, from, value) = (below(BYTES - len), below(BYTES - len), below(1 << 31) as u32);
        let address = base + to as u64;
        match below(4) {
            0 => {
                ok!(strict_cuda_fill(stream.0, address, len, value, 0x0103_0507));
                let byte = |index: usize| {
                    value.wrapping_add(0x0103_0507_u32.wrapping_mul(index as u32 / 4)).to_le_bytes()
                        [index % 4]
                };
                (0..len).for_each(|index| model[to + index] = byte(index));
                ok!(strict_cuda_expect(stream.0, address, len, value, 0x0103_0507));
            }
            1 => {
                model[to..to + len].rotate_left(len / 2);
                gpu.upload(stream, address, &model[to..to + len]);
            }
            _ if to.abs_diff(from) >= len => {
                ok!(cuMemcpyDtoDAsync_v2(address, base + from as u64, len, stream.0));
                model.copy_within(from..from + len, to);
            }
            _ => {
                ok!(cuMemsetD8Async(address, value & 0xff, len, stream.0));
                model[to..to + len].fill(value as u8);
            }
        }
        assert!(gpu.peek(base, BYTES) == model, "round {round}");
    }
}
