//! Blocks whose physical memory somebody outside the heap knows: a network card, NCCL, or another process.
//!
//! # How it works
//!
//! The books count each block's *registrations*. While it has one, the block is not moved, its pool does not sleep, and
//! if it is freed it awaits them. Its chunks are then never wholly free, so no plan remaps or releases them.
//!
//! A range that is not within one block may have free chunks, so its whole pool is frozen instead, as for a graph. That
//! is refused in the default pool, where it would end all defragmenting.
//!
//! A registration belongs to a [`Registration`](crate::Registration) guard, or is a *lease*: one import by another process.
//!
//! An *export* only lets other processes ask for a lease, by a token, and ends when the block is freed. It holds the
//! block still as a graph does, so the pool may sleep while nobody has imported it.
//!
//! # What must stay true
//!
//! - Each block in [`Exports`] is live, and has one hold in the books for being there.
//! - Each [`Registered`] is withdrawn once.

use foldhash::HashMap;
use vmheap_planner::{
    ArenaId, Backing, BlockId, Bytes, Extent, Marks, Offset, PoolId, Space, State as SpanState,
};

use super::wait::Wait;
use super::{Engine, State};
use crate::driver::share::Share;
use crate::driver::{Address, Handle};
use crate::error::{Error, Result};
use crate::registration::Chunks;
use crate::sharing::{ImportCounts, Token};

/// What is held in place for a registration.
#[derive(Clone, Copy, Debug)]
enum Scope {
    Block(BlockId),
    /// The pool of this range.
    Range(ArenaId, Extent),
}

impl Scope {
    fn arena(self) -> ArenaId {
        match self {
            Self::Block(block) => block.arena,
            Self::Range(arena, _) => arena,
        }
    }

    fn set_registered(self, state: &mut State, registered: bool) {
        match self {
            Self::Block(block) => state.space.set_registered(block, registered),
            Self::Range(arena, range) => {
                state.pools.set_range_registered(arena, range, registered, &mut state.space)
            }
        }
    }
}

/// One registration.
#[derive(Debug)]
pub(crate) struct Registered {
    scope: Scope,
    pub(crate) address: Address,
    pub(crate) size: Bytes,
    /// The chunks that the registered bytes touch.
    pub(crate) chunks: Chunks,
    /// The handle of each. They stay valid until the registration is withdrawn, so they can be used without the lock.
    pub(crate) handles: Vec<Handle>,
}

/// The blocks that other processes may import.
#[derive(Debug, Default)]
pub(super) struct Exports {
    tokens: HashMap<BlockId, Token>,
    by_token: HashMap<Token, Export>,
}

#[derive(Debug)]
struct Export {
    block: BlockId,
    imports: ImportCounts,
}

/// How a lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaseEnd {
    Closed,
    /// The importer went away without closing it.
    Abandoned,
}

impl Exports {
    /// Ends the export of a block, if it has one. The block may just have been freed.
    pub(super) fn remove(&mut self, block: BlockId, space: &mut Space) {
        if let Some(token) = self.tokens.remove(&block) {
            self.by_token.remove(&token);
            space.set_held(block, false);
        }
    }
}

/// The bytes of a live block that its owner asked for.
fn requested_bytes(state: &State, block: BlockId) -> Extent {
    let span = state.space.block(block);
    let SpanState::Live { padding, .. } = span.state else { unreachable!("the block is live") };
    Extent::at(span.offset, span.size - Bytes::from(padding))
}

fn add(state: &mut State, scope: Scope, bytes: Extent) -> Result<Registered> {
    let arena = scope.arena();
    state.pools.ensure_usable(arena.pool(), &state.space)?;
    scope.set_registered(state, true);
    let chunk_size = state.space.arena(arena).chunk_size();
    let slots = bytes.touched_slots(chunk_size);
    Ok(Registered {
        scope,
        address: state.executor.address_of(arena, bytes.start),
        size: bytes.size(),
        chunks: Chunks {
            address: state.executor.address_of(arena, slots.start.start(chunk_size)),
            chunk_size,
            count: slots.count().into(),
        },
        handles: state.executor.handles_at(arena, slots, &state.space),
    })
}

/// Registers the whole of a live block.
pub(crate) fn register(state: &mut State, block: BlockId) -> Result<Registered> {
    add(state, Scope::Block(block), requested_bytes(state, block))
}

/// Registers bytes that lie within one live block, whoever owns it, or anywhere in the memory of a pool that is not
/// the default one.
pub(crate) fn register_range(state: &mut State, address: Address, size: Bytes) -> Result<Registered> {
    let refuse =
        |why| Err(Error::InvalidArgument(format!("cannot register {size} bytes at {address:#x}: {why}")));
    let (first, start) = span_around(state, address).ok_or(Error::UnknownAddress(address))?;
    let (arena, is_live) = (state.space.arena(first.arena), state.space.born(first).is_some());
    if size == 0 {
        return refuse("the range is empty");
    }
    if is_live && size <= arena.span(first.span).extent().end - start {
        return add(state, Scope::Block(first), Extent::at(start, size));
    }
    if first.arena.pool() == PoolId::DEFAULT {
        return match is_live {
            true => refuse("in the default pool a range must lie within one block; use a pool of your own"),
            false => Err(Error::UnknownAddress(address)),
        };
    }
    let is_home = |slot| matches!(arena.backing(slot), Backing::Home(_));
    if size > arena.held_bytes()
        || !Extent::at(start, size).touched_slots(arena.chunk_size()).iter().all(is_home)
    {
        return refuse("the pool has no memory behind part of the range");
    }
    let range = Extent::at(start, size);
    add(state, Scope::Range(first.arena, range), range)
}

/// The span that has the byte at `address`, which need not be a block, and that byte's offset. Unless it is the first
/// byte of a raw block, this takes time in proportion to the arena's spans.
fn span_around(state: &State, address: Address) -> Option<(BlockId, Offset)> {
    if let Some(block) = state.raw_blocks.get(address) {
        return Some((block, state.space.block(block).offset));
    }
    for (id, arena) in state.space.arenas_with_chunks() {
        for range in arena.ranges() {
            let extent = range.extent(arena.chunk_size());
            let distance = address.wrapping_sub(state.executor.address_of(id, extent.start));
            if distance < extent.size() {
                let offset = extent.start + distance;
                let (span, _) = arena.spans().find(|(_, span)| offset < span.extent().end)?;
                return Some((BlockId { arena: id, span }, offset));
            }
        }
    }
    None
}

pub(crate) fn withdraw(state: &mut State, registered: &Registered) {
    match registered.scope {
        Scope::Block(block) => state.ended_pins.add(block, &state.space),
        Scope::Range(..) => state.ended_pins.add_for_any_block(),
    }
    registered.scope.set_registered(state, false);
    state.count_reusable();
}

/// Exports a live block under `token`, unless it is exported already. Returns the token that it has.
pub(crate) fn export(state: &mut State, block: BlockId, token: Token, share: &dyn Share) -> Result<Token> {
    // What an import would meet now is better said to the exporter.
    let trial = register_exportable(state, block, share)?;
    withdraw(state, &trial);
    if let Some(&token) = state.exports.tokens.get(&block) {
        return Ok(token);
    }
    state.space.set_held(block, true);
    state.exports.tokens.insert(block, token);
    state.exports.by_token.insert(token, Export { block, imports: ImportCounts::default() });
    Ok(token)
}

fn register_exportable(state: &mut State, block: BlockId, share: &dyn Share) -> Result<Registered> {
    let registered = register(state, block)?;
    share.ensure_exportable(&registered.handles).inspect_err(|_| withdraw(state, &registered))?;
    Ok(registered)
}

pub(crate) fn withdraw_export(state: &mut State, block: BlockId) {
    state.exports.remove(block, &mut state.space);
}

/// `None` if the block is not exported.
pub(crate) fn import_counts(state: &State, block: BlockId) -> Option<ImportCounts> {
    state.exports.tokens.get(&block).map(|token| state.exports.by_token[token].imports)
}

/// Registers the block that is exported under `token`, if any is, for a process that is about to import it. Its chunks
/// are exportable.
pub(crate) fn begin_lease(state: &mut State, token: Token, share: &dyn Share) -> Result<Option<Registered>> {
    state.ensure_alive()?;
    let Some(block) = state.exports.by_token.get(&token).map(|export| export.block) else { return Ok(None) };
    let registered = register_exportable(state, block, share)?;
    state.exports.by_token.entry(token).and_modify(|export| export.imports.open += 1);
    Ok(Some(registered))
}

/// The export may have ended since the lease began.
pub(crate) fn end_lease(state: &mut State, token: Token, registered: &Registered, end: LeaseEnd) {
    if let Some(export) = state.exports.by_token.get_mut(&token) {
        export.imports.open -= 1;
        export.imports.abandoned += u64::from(end == LeaseEnd::Abandoned);
    }
    withdraw(state, registered);
}

/// Waits for the work that has been queued so far on a live block's own stream, and on those declared on it. That
/// includes the work of whoever had its bytes before, and a copy that brought it here.
pub(crate) fn wait_for_uses(engine: &Engine, find: impl Fn(&State) -> Result<BlockId>) -> Result<()> {
    let mut has_waited = false;
    engine.run(|state| {
        if std::mem::replace(&mut has_waited, true) {
            return Ok(());
        }
        if state.is_capturing() {
            return Err(Error::CaptureOpen("wait for the work on a block").into());
        }
        let (block, timeline) = (find(state)?, state.space.timeline());
        let owner = state.space.born(block).expect("the block is live").stream;
        let mut marks = Marks::from_iter([timeline.now(owner)]);
        if let Some(refs) = state.space.refs(block) {
            marks.extend(refs.marks());
            marks.extend(refs.uses.iter().filter(|it| it.until_freed).map(|it| timeline.now(it.stream)));
        }
        Err(Wait::Work(marks).into())
    })
}

/// Waits for all work on the device, unless a capture is open.
pub(crate) fn wait_for_device(engine: &Engine) -> Result<()> {
    engine.wait_once(|_| Wait::Device)
}
