//! Copying: moving live blocks, when no window can be completed from whole chunks.
//!
//! Each strategy drafts its moves and prices them, and the cheapest draft that works is the plan.

mod draft;
mod evacuate;
mod join;
mod layout;
mod slide;
mod squeeze;

use self::draft::Draft;
use self::layout::Layout;
use crate::access::{Access, hazards_of_moving};
use crate::arena::Backing;
use crate::context::Context;
use crate::plan::{Plan, Route, Step};
use crate::timeline::{Marks, StreamId};
use crate::units::{ArenaId, Bytes, Extent};
use crate::window::{Supply, Survey};

/// The cheapest way to a span of `size` that copies.
pub(crate) fn route(
    cx: Context,
    id: ArenaId,
    stream: StreamId,
    size: Bytes,
    supply: Supply,
    reach: Access,
) -> Option<Route> {
    let (copies, completion) = plan(cx, id, stream, size, supply, reach)?;
    let unreserved = cx.space.arena(id).unreserved();
    let mapped = copies.steps.iter().chain(&completion.steps).filter_map(|step| match *step {
        Step::Map { slot, .. } => Some(slot),
        _ => None,
    });
    if let Some(last) = mapped.max().filter(|&last| last >= unreserved.start) {
        return Some(Route::Extend { arena: id, slots: last.0 + 1 - unreserved.start.0 });
    }
    if !cx.space.rules().late_unmap && completion.steps.iter().any(|step| matches!(step, Step::Vacate(_))) {
        return Some(Route::Prepare(copies));
    }
    // Chunks are created first, so that nothing has moved if the driver refuses one.
    let (mut steps, rest): (Vec<_>, Vec<_>) =
        completion.steps.into_iter().partition(|&step| step == Step::Create);
    steps.extend(copies.steps.into_iter().chain(rest));
    Some(Route::Room(Plan { steps, ..copies }))
}

/// Whether copying could make a span of `size`, given a supply that may be imagined.
pub(crate) fn reaches(cx: Context, id: ArenaId, stream: StreamId, size: Bytes, supply: Supply) -> bool {
    plan(cx, id, stream, size, supply, cx.reach()).is_some()
}

/// The steps that move blocks, and those that complete the window afterwards. They may map slots
/// that the arena has yet to reserve.
fn plan(
    cx: Context,
    id: ArenaId,
    stream: StreamId,
    size: Bytes,
    supply: Supply,
    reach: Access,
) -> Option<(Plan, Plan)> {
    let layout = Layout::new(cx, cx.space.arena(id), stream, size, supply, reach);
    if size > layout.free + u64::from(supply.spare + supply.growth) * layout.chunk {
        return None;
    }
    let in_place = [evacuate::clear_window(&layout), slide::draft(&layout)];
    let mut drafts: Vec<Draft> = in_place.into_iter().flatten().collect();
    // The others map at least the whole span, so a cheap draft saves working them out.
    let least = layout.mapping_price(size.div_ceil(layout.chunk));
    if !drafts.iter().any(|draft| draft.in_place.is_some() && draft.micros <= least) {
        let clusters = layout.clusters();
        let remapping = [
            evacuate::empty_chunks(&layout, &clusters),
            squeeze::draft(&layout),
            join::draft(&layout, clusters),
        ];
        drafts.extend(remapping.into_iter().flatten());
    }
    drafts.sort_by(|a, b| a.micros.total_cmp(&b.micros));
    drafts.into_iter().find_map(|draft| {
        let copies = spell_out(&layout, id, stream, &draft);
        if let Some(hole) = draft.in_place {
            let claim = Step::Claim(Extent::at(hole.start, size));
            return Some((copies, Plan { steps: vec![claim], ..Plan::new(id, stream) }));
        }
        let mut after = cx.space.clone();
        let unreserved = layout.arena.unreserved();
        if draft.shifts.iter().any(|(_, to)| unreserved.contains(to.start)) {
            after.add_range_at(id, unreserved);
        }
        after.apply_all(&copies);
        let arena = after.arena(id);
        let survey = Survey::thorough(&after, arena, stream, reach, size);
        Some((copies, survey.back(id, survey.choose(size, supply)?, supply)))
    })
}

/// The steps of a draft, with the waits that they need.
fn spell_out(layout: &Layout, id: ArenaId, stream: StreamId, draft: &Draft) -> Plan {
    let arena = layout.arena;
    let mut holes = draft.holes.clone();
    holes.sort_unstable();
    holes.dedup();
    let holes = || holes.iter().map(|&index| &layout.pieces[index]);
    let mut waits = Marks::default();
    let mut add_hazards = |first, extent: Extent| {
        for (_, span) in arena.spans.iter_from(first).take_while(|(_, span)| span.offset < extent.end) {
            waits.extend(hazards_of_moving(layout.space.timeline(), arena, span, stream, layout.permissions));
        }
    };
    for hole in holes() {
        add_hazards(hole.span, hole.extent);
    }
    for motion in &draft.moves {
        add_hazards(motion.block, arena.span(motion.block).extent());
    }
    for (from, _) in &draft.shifts {
        let extent = from.extent(layout.chunk);
        let first = layout.pieces.partition_point(|piece| piece.extent.end <= extent.start);
        add_hazards(layout.pieces[first].span, extent);
    }

    let mut plan = Plan::new(id, stream);
    let shifted = || draft.shifts.iter().flat_map(|(from, to)| from.iter().zip(to.iter()));
    for (_, slot) in shifted() {
        if arena.backing(slot) != Backing::Unmapped {
            plan.steps.push(Step::Unmap(slot));
        }
    }
    plan.steps.extend(shifted().map(|(source, slot)| Step::Map { slot, source: Some(source) }));
    plan.wait_for(&waits);
    plan.steps.extend(holes().map(|hole| Step::Claim(hole.extent)));
    plan.steps.extend(draft.shifts.iter().map(|&(from, to)| Step::Shift { from, to: to.start }));
    plan.steps.extend(draft.moves.iter().copied().map(Step::Move));
    plan
}
