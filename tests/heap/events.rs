//! What listeners hear, and what they may do.

use std::sync::mpsc::{Receiver, channel};

use proptest::prelude::*;
use vmheap::{Backend, Event, EventKind, Heap, Subscription};

use crate::shadow::{Setup, Shadow, ops, setup};
use crate::support::{GIB, KIB, MIB, PAGE, Scene, config, layout, trials};

fn listen(heap: &Heap) -> (Subscription, Receiver<Event>) {
    let (sender, events) = channel();
    (heap.listen(move |event| _ = sender.send(event.clone())).unwrap(), events)
}

/// Checks that a heap's events are all there and in order, each with totals equal to the running sums.
fn check_totals(heap: &Heap, events: &[Event]) {
    let (mut allocated, mut active, mut reserved) = (0, 0, 0);
    for (sequence, event) in (0..).zip(events) {
        match event.kind {
            EventKind::Allocate { .. } => (allocated, active) = (allocated + event.size, active + event.size),
            EventKind::Free { .. } => allocated += event.size,
            EventKind::Reusable => active += event.size,
            EventKind::Reserve | EventKind::Release => reserved += event.size,
            _ => {}
        }
        let totals = [event.allocated, event.active, event.reserved].map(|total| total as i64);
        assert_eq!((event.sequence, totals), (sequence, [allocated, active, reserved]), "{event:?}");
    }
    let stats = heap.stats();
    assert_eq!(
        [stats.allocated, stats.active, stats.reserved].map(|it| it.current as i64),
        [allocated, active, reserved]
    );
}

#[test]
fn a_blocks_life_is_told_with_its_address_size_stream_and_interface() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let (stream, (_listening, events)) = (heap.new_stream().unwrap(), listen(&heap));
    let address = heap.on(&stream).external().alloc(PAGE - 1).unwrap().address();
    heap.trim().unwrap();
    heap.alloc(2 * GIB).unwrap_err();
    let told = |event: Event| {
        let name: String =
            format!("{:?}", event.kind).chars().take_while(char::is_ascii_alphabetic).collect();
        (event.size != 0).then_some((name, event.address, event.size, event.stream, event.external))
    };
    let (page, id) = (PAGE as i64, Some(stream.id()));
    let expected = [
        ("Reserve", 0, page, None, false),
        ("Map", address, page, None, false),
        ("Allocate", address, page, id, true),
        ("Free", address, -page, id, true),
        ("Reusable", address, -page, id, true),
        ("Unmap", address, -page, None, false),
        ("Release", 0, -page, None, false),
        ("OutOfMemory", 0, 2 * GIB as i64, Some(heap.default_stream().id()), false),
    ];
    let expected = expected
        .map(|(name, address, size, stream, external)| (name.into(), address, size, stream, external));
    assert_eq!(events.try_iter().filter_map(told).collect::<Vec<_>>(), expected);
}

#[test]
fn a_compaction_tells_each_move_and_then_its_report() {
    let scene = Scene::full(MIB, PAGE, "F1 M1 F1 U1");
    let address = || scene.movable[0].pin(scene.heap.default_stream()).unwrap().address();
    let (old, (_listening, events)) = (address(), listen(&scene.heap));
    let report = scene.heap.compact().unwrap();
    let [.., moved, ended] = &events.try_iter().collect::<Vec<_>>()[..] else { panic!("too few events") };
    assert!(matches!(moved.kind, EventKind::Move { from, .. } if from == old) && moved.address == address());
    assert_eq!(ended.kind, EventKind::Compaction(Box::new(report)));
}

#[test]
fn totals_are_consistent_across_sixteen_threads() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let (_listening, events) = listen(&heap);
    std::thread::scope(|scope| {
        for thread in 0..16 {
            let heap = &heap;
            scope.spawn(move || {
                let (stream, mut _held) = (heap.new_stream().unwrap(), None);
                for nth in 0..50 {
                    let block = heap.on(&stream).alloc(1 + (thread * 50 + nth) * 7919 % 3000 * KIB).unwrap();
                    block.record_stream(if nth % 5 == 0 { heap.default_stream() } else { &stream }).unwrap();
                    _held = Some(block);
                    std::thread::yield_now();
                }
            });
        }
    });
    heap.trim().unwrap();
    let events: Vec<_> = events.try_iter().collect();
    assert_eq!(events.iter().filter(|it| matches!(it.kind, EventKind::Allocate { .. })).count(), 800);
    check_totals(&heap, &events);
}

#[test]
fn a_listener_that_panics_harms_nobody() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let _panicking = heap.listen(|_| std::panic::resume_unwind(Box::new("a listener's bug"))).unwrap();
    let (_listening, events) = listen(&heap);
    drop(heap.alloc_batch([KIB, MIB]).unwrap());
    heap.validate().unwrap();
    check_totals(&heap, &events.try_iter().collect::<Vec<_>>());
}

#[test]
fn a_listener_may_call_the_heap() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let inner = heap.clone();
    let calling_back = heap.listen(move |event| {
        if let EventKind::Allocate { requested: size @ 2.., .. } = event.kind {
            drop((inner.alloc(size / 2).unwrap(), inner.listen(|_| {}).unwrap()));
            inner.trim().and_then(|_| inner.validate()).unwrap();
        }
    });
    let (_listening, events) = listen(&heap);
    let _block = heap.alloc(4 * MIB).unwrap();
    assert_eq!(heap.stats().allocations, 23);
    check_totals(&heap, &events.try_iter().collect::<Vec<_>>());
    drop(calling_back);
}

#[test]
fn a_listener_may_end_its_own_subscription_and_own_blocks() {
    let heap = Heap::host(config(GIB, PAGE)).unwrap();
    let (sender, subscriptions) = channel::<Subscription>();
    let (subscriptions, block) = (std::sync::Mutex::new(subscriptions), heap.alloc(KIB).unwrap());
    let listener = move |_: &Event| drop((subscriptions.lock().unwrap().try_recv(), &block));
    sender.send(heap.listen(listener).unwrap()).unwrap();
    heap.mark_step();
    assert_eq!(heap.memory_allocated(), 0, "the listener has been dropped, and its block with it");
}

proptest! {
    #![proptest_config(trials(40))]

    #[test]
    fn any_script_is_told_in_full_and_listening_changes_no_decision(setup in setup(32), ops in ops(100)) {
        let setup = Setup { listening: false, ..setup };
        let [mut heard, mut unheard] = [(); 2].map(|()| Shadow::new(&setup, Backend::Sim));
        let (_listening, events) = listen(&heard.heap);
        for op in &ops {
            heard.apply(op);
            unheard.apply(op);
        }
        prop_assert_eq!(layout(&heard.heap), layout(&unheard.heap));
        check_totals(&heard.heap, &events.try_iter().collect::<Vec<_>>());
    }
}

#[test]
fn a_listener_may_wake_the_pool_whose_sleep_it_hears_of() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let pool = heap.new_pool().unwrap();
    let _block = pool.on(heap.default_stream()).alloc(PAGE).unwrap();
    drop(pool.on(heap.default_stream()).alloc(PAGE).unwrap());
    let waker = pool.clone();
    let wake_on_release = move |event: &Event| {
        if event.kind == EventKind::Release {
            waker.wake().unwrap();
        }
    };
    let _listening = heap.listen(wake_on_release).unwrap();
    pool.sleep(vmheap::Sleep::DiscardContents).unwrap();
    assert!(!pool.is_asleep());
}

#[test]
fn a_wait_for_two_streams_counts_twice_and_tells_of_the_fence_of_each() {
    let heap = Heap::sim(config(GIB, PAGE)).unwrap();
    let streams = [(); 2].map(|()| heap.new_stream().unwrap());
    let blocks = streams.each_ref().map(|stream| heap.on(stream).alloc(4 * PAGE).unwrap());
    streams.iter().for_each(|stream| stream.model_work());
    drop(blocks);
    let (_listening, events) = listen(&heap);
    heap.trim().unwrap();
    assert_eq!(heap.work().host_waits, 2);
    let events: Vec<Event> = events.try_iter().collect();
    for stream in &streams {
        let own = || events.iter().filter(|event| event.stream == Some(stream.id()));
        assert!(own().any(|event| matches!(event.kind, EventKind::Fence { .. })));
        assert!(own().any(|event| matches!(event.kind, EventKind::Complete { .. })));
    }
}
