//! Sizes, batches, arenas and limits.

use vmheap::{Error, Heap};

use crate::support::{GIB, KIB, MIB, PAGE, Scene, config, layout};

#[test]
fn huge_sizes_run_out_of_memory_and_change_nothing() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let _movable = heap.alloc_movable_batch([3 * MIB, KIB]).unwrap();
    let before = layout(&heap);
    for size in [GIB, 1 << 40, 1 << 53, 1 << 63, u64::MAX - 511, u64::MAX] {
        for sizes in [vec![size], vec![size; 3], vec![KIB, size, MIB]] {
            let error = heap.alloc_batch(&sizes).unwrap_err();
            assert!(error.as_out_of_memory().unwrap().requested >= size - 511, "{error}");
            assert!(!heap.try_alloc_batch(&sizes) && !heap.plan(&sizes).unwrap().fits);
            assert!(!heap.compact_for(&sizes).unwrap().fits);
        }
        assert!(heap.alloc(size).unwrap_err().to_string().starts_with("out of memory: not fragmentation: "));
    }
    assert_eq!(layout(&heap), before);
    heap.validate().unwrap();
}

#[test]
fn an_empty_block_has_no_memory() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let [mut empty, full] = heap.alloc_batch([0, 1]).unwrap();
    assert!(empty.is_empty() && empty.address() == 0 && !full.is_empty());
    assert_eq!(empty.pin(heap.default_stream()).unwrap().address(), 0);
    assert!(empty.write(0, &[]).is_ok() && empty.write(0, &[1]).is_err());
    assert_eq!((heap.stats().allocations, heap.memory_allocated()), (1, 512));
}

#[test]
fn transfers_stay_inside_the_block() {
    let mut block = Heap::host(config(GIB, PAGE)).unwrap().alloc(10).unwrap();
    block.write(8, b"ab").unwrap();
    for offset in [9, u64::MAX] {
        assert!(block.read(offset, &mut [0; 2]).unwrap_err().to_string().contains("outside a block of 10"));
    }
    let simulated = Heap::sim(config(GIB, PAGE)).unwrap().alloc(10).unwrap();
    assert!(matches!(simulated.read(0, &mut [0]), Err(Error::NoContents)));
}

#[test]
fn a_batch_is_all_or_nothing() {
    let scene = Scene::full(MIB, PAGE, "U1 F2 U2 F2 U1");
    assert!(scene.heap.alloc_batch([MIB, 3 * MIB]).is_err());
    assert_eq!((scene.draw().as_str(), scene.heap.max_memory_allocated()), ("U1 F2 U2 F2 U1", 4 * MIB));
    assert_eq!(scene.heap.alloc_batch(vec![2 * MIB, 0, 2 * MIB]).unwrap().len(), 3);
}

#[test]
fn the_rounded_size_picks_the_arena() {
    for (size, reserved) in [(MIB - 512, PAGE), (MIB - 511, 8 * PAGE)] {
        let heap = Heap::sim(config(GIB, 8 * PAGE)).unwrap();
        let _block = heap.alloc(size).unwrap();
        assert_eq!(heap.memory_reserved(), reserved);
    }
}

#[test]
fn the_arenas_share_the_capacity() {
    let heap = Heap::sim(config(4 * PAGE, 2 * PAGE)).unwrap();
    drop(heap.alloc(4 * PAGE).unwrap());
    drop(heap.alloc_batch([512 * KIB; 16]).unwrap());
    let _large = heap.alloc(4 * PAGE - KIB).unwrap();
    let _small_in_the_large_arena = heap.alloc(KIB).unwrap();
    assert_eq!(heap.available().unwrap(), 0);
}

#[test]
fn the_memory_fraction_changes_while_running() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let block = heap.alloc(GIB / 2).unwrap();
    heap.set_memory_fraction(0.25).unwrap();
    assert_eq!((heap.capacity(), heap.available().unwrap()), (GIB / 4, 0));
    assert!(heap.alloc(1).is_err());
    drop(block);
    heap.trim().unwrap();
    assert_eq!(heap.available().unwrap(), GIB / 4);
    for bad in [-0.1, 1.1, f64::NAN] {
        assert!(heap.set_memory_fraction(bad).unwrap_err().to_string().contains("from 0 to 1"));
    }
    heap.set_memory_fraction(1.0).unwrap();
    heap.alloc(GIB).unwrap();
}

#[test]
fn blocks_outlive_their_heap_on_any_thread() {
    let mut block = Heap::host(config(GIB, PAGE)).unwrap().alloc(3 * MIB).unwrap();
    block.write(PAGE - 1, b"ab").unwrap();
    let read = move || {
        let mut bytes = [0; 2];
        block.read(PAGE - 1, &mut bytes).map(|()| bytes)
    };
    assert_eq!(&std::thread::spawn(read).join().unwrap().unwrap(), b"ab");
}
