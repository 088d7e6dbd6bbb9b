//! Making the largest span that the free bytes allow, as an explicit compaction does.

use vmheap_planner::Step::Vacate;
use vmheap_planner::{Cost, Gathering, Permissions, Route};

use crate::books::{Books, CHUNK, LARGE, OURS, UNIT, plan, slots};

fn at_any_cost(books: &Books) -> Option<Gathering> {
    books.planner().gatherable(LARGE, OURS, |_| true)
}

#[test]
fn there_is_nothing_to_gather_if_no_larger_span_can_be_made() {
    for layout in ["M4 F8", "U1 F3 U1 F2 U1"] {
        assert!(at_any_cost(&Books::drawn(layout)).is_none(), "{layout}");
    }
}

#[test]
fn a_gathering_that_cannot_afford_to_remap_copies_for_as_long_as_that_is_permitted() {
    let books = Books::drawn("F4 M1 F7");
    let gathering = books.planner().gatherable(LARGE, OURS, |cost| cost.mapped == 0).unwrap();
    assert_eq!(gathering.size, 11 * UNIT);
    let refused = books.with(Permissions { copy: false, ..Permissions::ALL });
    assert_eq!(refused.planner().route_gather(gathering), Route::Exhausted);
}

#[test]
fn a_gathering_does_not_wait_for_a_chunk_that_is_on_its_way_out() {
    let (mut books, mut cost) = (Books::drawn("U4 M2 F2 M2 F2"), Cost::default());
    books.space.free(books.blocks[0]);
    books.space.apply_all(&plan(&[Vacate(slots(0, 1))]));
    let gathering = at_any_cost(&books).unwrap();
    assert_eq!(books.follow(CHUNK, &mut cost, |books| books.planner().route_gather(gathering)), Some(LARGE));
    assert_eq!(cost.host_waits, 0);
}
