//! Where blocks came from, and a table of them grouped by that.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use vmheap_trace::unstable::{Frame, Stack};

const MAX_GROUPS: usize = 12;
const MAX_FRAMES: usize = 12;
/// Of each path and name. A path is cut at its start, a name at its end.
const MAX_CHARS: usize = 120;

/// A block in use.
pub(super) struct Holder {
    pub(super) stack: Option<Stack>,
    /// What to say instead of a stack.
    pub(super) fallback: String,
    pub(super) bytes: u64,
    /// Free bytes that it keeps from being used elsewhere.
    pub(super) stranded: u64,
}

/// The groups that strand the most if `by_stranded`, else those that hold the most.
pub(super) fn table(holders: impl Iterator<Item = Holder>, by_stranded: bool) -> Value {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(Holder, u64)>::new());
    for holder in holders {
        let key = holder.stack.as_ref().map(Arc::as_ptr).ok_or_else(|| holder.fallback.clone());
        let place = *places.entry(key).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((group, blocks)) => {
                group.bytes = group.bytes.saturating_add(holder.bytes);
                group.stranded = group.stranded.saturating_add(holder.stranded);
                *blocks += 1;
            }
            None => groups.push((holder, 1)),
        }
    }
    groups.sort_by_key(|(group, _)| {
        std::cmp::Reverse((if by_stranded { group.stranded } else { 0 }, group.bytes))
    });
    let rows = groups.iter().take(MAX_GROUPS).map(|(group, blocks)| {
        let origin =
            group.stack.as_ref().map_or_else(|| json!({ "headline": group.fallback, "stack": [] }), of);
        json!({ "origin": origin, "blocks": blocks, "bytes": group.bytes, "stranded": group.stranded })
    });
    rows.collect()
}

/// A headline from the user's own code where there is any, and the stack behind it.
pub(super) fn of(stack: &Stack) -> Value {
    let is_library =
        |frame: &&Arc<Frame>| frame.file.contains("site-packages") || frame.file.contains("dist-packages");
    let mut own: Vec<_> = stack.iter().filter(|frame| !is_library(frame)).take(2).collect();
    if own.is_empty() {
        own.extend(stack.first());
    }
    let short =
        |frame: &&Arc<Frame>| describe(frame, frame.file.rsplit(['/', '\\']).next().unwrap_or_default());
    json!({
        "headline": own.iter().map(short).collect::<Vec<_>>().join(", from "),
        "stack": stack.iter().take(MAX_FRAMES).map(|frame| describe(frame, &frame.file)).collect::<Value>(),
    })
}

fn describe(frame: &Frame, file: &str) -> String {
    let file: String = file.chars().skip(file.chars().count().saturating_sub(MAX_CHARS)).collect();
    let function: String = frame.function.chars().take(MAX_CHARS).collect();
    if frame.line == 0 { function } else { format!("{file}:{} in {function}", frame.line) }
}
