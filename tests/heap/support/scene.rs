//! Heaps with a given layout, built so that no placement policy has a choice.

use vmheap::{Block, Config, Heap, Movable, SpanState};

/// A heap with one arena, laid out by words such as `U2 M0.5 F1.5 G2`: fixed blocks, movable ones, free
/// spans and gaps, with their sizes in units. `=` after `U`, `M` or `F` gives bytes instead.
pub struct Scene {
    pub heap: Heap,
    pub fixed: Vec<Block>,
    pub movable: Vec<Movable>,
    unit: u64,
}

fn parse(text: &str, unit: u64) -> Vec<(char, u64)> {
    let size = |text: &str| match text.strip_prefix('=') {
        Some(bytes) => bytes.parse().unwrap(),
        None => (text.parse::<f64>().unwrap() * unit as f64) as u64,
    };
    text.split_whitespace().map(|word| (word.chars().next().unwrap(), size(&word[1..]))).collect()
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Scene {
    /// A sim heap that has reserved all its capacity.
    pub fn full(unit: u64, chunk: u64, text: &str) -> Self {
        Self::new(Heap::sim, super::config(0, chunk), unit, text)
    }

    /// The capacity of `config` is what the heap can still reserve.
    pub fn new(make: fn(Config) -> vmheap::Result<Heap>, mut config: Config, unit: u64, text: &str) -> Self {
        let parts = parse(text, unit);
        let total = |kinds: &str| parts.iter().filter(|it| kinds.contains(it.0)).map(|it| it.1).sum::<u64>();
        let capacity = config.capacity.unwrap() + total("UMF");
        // A power of two makes the memory fraction exact.
        let device = capacity.max(total("UMFG")).next_power_of_two();
        (config.capacity, config.pre_alloc, config.small_threshold) = (Some(device), total("UMFG"), 0);
        let heap = make(config).unwrap();

        // With the rest tiled over, each part is allocated in the only hole there is.
        let tile = parts.iter().fold(0, |tile, part| gcd(tile, part.1));
        let mut tiles: Vec<_> = (0..total("UMFG") / tile).map(|_| heap.alloc(tile).unwrap()).collect();
        tiles.sort_by_key(Block::address);
        let (mut fixed, mut movable, mut free, mut gaps) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for &(kind, size) in &parts {
            drop(tiles.drain(..(size / tile) as usize));
            match kind {
                'U' => fixed.push(heap.alloc(size).unwrap()),
                'M' => movable.push(heap.alloc_movable(size).unwrap()),
                'F' => free.push(heap.alloc(size).unwrap()),
                _ => gaps.push(heap.alloc(size).unwrap()),
            }
        }
        drop(gaps);
        heap.trim().unwrap();
        drop(free);
        heap.set_memory_fraction(capacity as f64 / device as f64).unwrap();
        heap.reset_peaks();
        let scene = Self { heap, fixed, movable, unit };
        assert_eq!(scene.parts(), parts);
        scene
    }

    fn parts(&self) -> Vec<(char, u64)> {
        let arena = self.heap.snapshot().unwrap().arenas.into_iter().find(|it| !it.small).unwrap();
        let letter = |state| match state {
            SpanState::Live { movable: true, .. } => 'M',
            SpanState::Live { .. } => 'U',
            SpanState::Free => 'F',
            SpanState::Unmapped => 'G',
            _ => 'A',
        };
        let mut parts: Vec<_> = arena.spans.iter().map(|span| (letter(span.state), span.size)).collect();
        parts.pop_if(|last| last.0 == 'G');
        parts
    }

    /// The layout now, without its last gap. `A` is a freed block that awaits a stream.
    pub fn draw(&self) -> String {
        let word = |&(kind, size): &(char, u64)| format!("{kind}{}", size as f64 / self.unit as f64);
        self.parts().iter().map(word).collect::<Vec<_>>().join(" ")
    }
}
