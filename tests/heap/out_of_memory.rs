//! What an out-of-memory error says, and whether its remedies work.

use proptest::prelude::*;
use vmheap::Remedy::{
    DropGraphs, EnableRemapping, EndTheCapture, MoreCapacity, MovableBlocks, RaiseMemoryFraction,
    SmallerChunks,
};
use vmheap::{Heap, OutOfMemory};

use crate::support::{KIB, MIB, PAGE, Scene, config, trials};

fn refusal(heap: &Heap, size: u64) -> OutOfMemory {
    heap.alloc(size).unwrap_err().as_out_of_memory().unwrap().clone()
}

#[test]
fn every_figure() {
    let mut scene = Scene::full(MIB, 2 * PAGE, "U1 F2 U2 F7 U0.5 F0.5 U3 U4");
    let _pin = scene.fixed.pop().unwrap().pin(scene.heap.default_stream()).unwrap();
    let oom = refusal(&scene.heap, 8 * MIB - 1);
    assert_eq!([oom.requested, oom.capacity, oom.reserved], [8 * MIB, 20 * MIB, 20 * MIB]);
    assert_eq!([oom.live, oom.awaiting, oom.free], [13 * MIB / 2, 4 * MIB, 19 * MIB / 2]);
    assert_eq!([oom.largest_free, oom.stranded, oom.private], [7 * MIB, 11 * MIB / 2, 0]);
    let named: Vec<_> = oom.obstacles.iter().map(|it| (it.address, it.size, it.strands)).collect();
    let blame = |nth: usize, strands| (scene.fixed[nth].address(), scene.fixed[nth].size(), strands);
    assert_eq!(named, [blame(1, 3 * MIB), blame(0, 2 * MIB), blame(2, MIB / 2)]);
    assert_eq!(
        oom.remedies,
        [MovableBlocks, SmallerChunks, RaiseMemoryFraction, MoreCapacity { bytes: 4 * MIB }]
    );
    let [first, second, third] = [0, 1, 2].map(|nth| named[nth].0);
    assert_eq!(
        oom.to_string(),
        format!(
            "out of memory: fragmentation: 9.50 MiB is unused, but in pieces that cannot be joined, under a memory \
             fraction of 0.625 (20.00 MiB). What would help: movable blocks, unpinned and with compaction allowed \
             (PyTorch's tensors cannot be movable); or \
             smaller chunks (FLAGS_vmm_chunk_size_in_mb); or a higher memory fraction; or about 4.00 MiB more \
             capacity. The request was for 8.00 MiB. Of a capacity of 20.00 MiB, 20.00 MiB is reserved: 6.50 MiB \
             live, 4.00 MiB awaiting streams or graphs, and 9.50 MiB free. The largest free span is 7.00 MiB, and \
             5.50 MiB is stranded in partly used chunks: 3.00 MiB by the 2.00 MiB block at {first:#x}, 2.00 MiB by \
             the 1.00 MiB block at {second:#x}, 512.00 KiB by the 512.00 KiB block at {third:#x}."
        )
    );
}

#[test]
fn a_device_that_is_simply_full_needs_capacity_alone() {
    let scene = Scene::full(MIB, 2 * PAGE, "U1 F3");
    assert_eq!(refusal(&scene.heap, 12 * MIB).remedies, [MoreCapacity { bytes: 12 * MIB }]);
    let movable = Scene::full(MIB, PAGE, "M1 F1 M1 F1 M1 F1");
    assert_eq!(
        refusal(&movable.heap, 5 * MIB).remedies,
        [RaiseMemoryFraction, MoreCapacity { bytes: 2 * MIB }]
    );
}

fn first_sentence(heap: &Heap, size: u64) -> String {
    refusal(heap, size).to_string().split(". ").next().unwrap().to_owned()
}

#[test]
fn the_first_sentence_is_the_answer_and_names_a_limit() {
    let heap = Heap::sim(config(1000 * MIB, PAGE)).unwrap();
    let _live = heap.alloc(400 * MIB).unwrap();
    assert_eq!(first_sentence(&heap, 1228 * MIB), "out of memory: not fragmentation: 628.00 MiB short");
    heap.set_memory_fraction(0.7).unwrap();
    assert_eq!(
        first_sentence(&heap, 400 * MIB),
        "out of memory: not fragmentation: 100.00 MiB short, under a memory fraction of 0.7 (700.00 MiB)"
    );
    assert!(refusal(&heap, 600 * MIB).remedies.contains(&RaiseMemoryFraction));
    assert!(!refusal(&heap, 602 * MIB).remedies.contains(&RaiseMemoryFraction));

    let mut limited = config(1000 * MIB, PAGE);
    limited.memory_limit = Some(100 * MIB);
    assert_eq!(
        first_sentence(&Heap::sim(limited).unwrap(), 101 * MIB),
        "out of memory: not fragmentation: 1.00 MiB short, under a configured limit of 100.00 MiB"
    );
}

#[test]
fn each_remedy_for_fragmentation_works() {
    let growing = Scene::new(Heap::sim, config(0, PAGE).growth_only(), MIB, "F2 U2 F2");
    assert_eq!(refusal(&growing.heap, 4 * MIB).remedies[0], EnableRemapping);
    Scene::full(MIB, PAGE, "F2 U2 F2").heap.alloc(4 * MIB).unwrap();

    let stranding = Scene::full(MIB, 2 * PAGE, "F2 U2 F2 U2");
    assert_eq!(refusal(&stranding.heap, 4 * MIB).remedies[..2], [MovableBlocks, SmallerChunks]);
    Scene::full(MIB, 2 * PAGE, "F2 M2 F2 M2").heap.alloc(4 * MIB).unwrap();
    Scene::full(MIB, PAGE, "F2 U2 F2 U2").heap.alloc(4 * MIB).unwrap();
}

#[test]
fn a_capture_and_then_its_graph_are_blamed() {
    let scene = Scene::new(Heap::sim, config(4 * MIB, PAGE), MIB, "F2 U2 F2");
    let (heap, stream) = (&scene.heap, scene.heap.new_stream().unwrap());
    let pool = heap.new_pool().unwrap();
    let capture = pool.begin_capture(&stream).unwrap();
    drop(heap.on(&stream).alloc(4 * MIB).unwrap());
    assert_eq!(refusal(heap, 4 * MIB).remedies[0], EndTheCapture);
    let graph = capture.end();
    let oom = refusal(heap, 8 * MIB);
    assert_eq!(
        (oom.private, &oom.remedies[..]),
        (4 * MIB, &[DropGraphs, RaiseMemoryFraction, MoreCapacity { bytes: 4 * MIB }][..])
    );
    let answer = "not fragmentation: 4.00 MiB short while streams or graphs hold 4.00 MiB of freed memory";
    assert!(oom.to_string().contains(answer), "{oom}");
    drop(graph);
    heap.alloc(8 * MIB).unwrap();
}

#[test]
fn a_graph_that_keeps_its_own_pool_from_being_remapped_is_blamed() {
    let heap = Heap::sim(config(3 * PAGE, PAGE)).unwrap();
    let (pool, stream) = (heap.new_pool().unwrap(), heap.default_stream());
    let capture = pool.begin_capture(stream).unwrap();
    let [first, _middle, last] = [(); 3].map(|()| heap.alloc(PAGE).unwrap());
    drop((first, last));
    let graph = capture.end();
    let error = pool.on(stream).alloc(2 * PAGE).unwrap_err();
    assert_eq!(error.as_out_of_memory().unwrap().remedies[0], DropGraphs);
    drop(graph);
    pool.on(stream).alloc(2 * PAGE).unwrap();
}

#[test]
fn a_refused_request_succeeds_once_its_obstacle_is_gone() {
    let mut scene = Scene::full(MIB, PAGE, "F1 M1 F1 U1");
    let pin = scene.movable[0].pin(scene.heap.default_stream()).unwrap();
    assert_eq!(refusal(&scene.heap, 2 * MIB), refusal(&scene.heap, 2 * MIB));
    drop(pin);
    scene.heap.alloc(2 * MIB).unwrap();
    refusal(&scene.heap, 3 * MIB);
    scene.fixed.clear();
    scene.heap.alloc(3 * MIB).unwrap();
    assert_eq!(scene.heap.stats().failures, 3);
}

proptest! {
    #![proptest_config(trials(200))]

    #[test]
    fn the_capacity_asked_for_is_enough_and_with_fixed_blocks_no_less_is(
        blocks in prop::collection::vec((1..24u64, any::<bool>()), 1..30),
        request in 1..200u64,
        (chunk, remap, movable) in (1..4u64, any::<bool>(), any::<bool>()),
    ) {
        const DEVICE: u64 = 1 << 30;
        let mut config = config(DEVICE, chunk * PAGE);
        config.remap = remap;
        let heap = Heap::sim(config).unwrap();
        let all: Vec<_> = blocks.iter().map(|it| heap.alloc_movable(it.0 * 256 * KIB).unwrap()).collect();
        let kept: Vec<_> = all.into_iter().zip(&blocks).filter(|(_, it)| it.1).map(|(block, _)| block).collect();
        let pin = |block: &vmheap::Movable| block.pin(heap.default_stream()).unwrap();
        let _pins: Vec<_> = kept.iter().filter(|_| !movable).map(pin).collect();
        let set_capacity = |bytes: u64| heap.set_memory_fraction(bytes as f64 / DEVICE as f64).unwrap();
        let capacity = heap.memory_reserved() + MIB;
        set_capacity(capacity);
        if let Err(error) = heap.alloc(request * 256 * KIB) {
            let Some(&MoreCapacity { bytes }) = error.as_out_of_memory().unwrap().remedies.last() else {
                panic!("{error}");
            };
            set_capacity(capacity + bytes - 512);
            prop_assert!(movable || heap.available().unwrap() < request * 256 * KIB, "{error}");
            set_capacity(capacity + bytes);
            prop_assert!(heap.alloc(request * 256 * KIB).is_ok(), "{error}");
        }
    }
}
