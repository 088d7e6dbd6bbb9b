//! Numbers, places and warnings as people write them.

use bytesize::ByteSize;
use vmheap_trace::{Trace, Warning};

pub(crate) fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes))
}

/// A size that can be given back as `--capacity`: rounded, it might no longer be enough.
pub(crate) fn device(bytes: u64) -> String {
    if bytes.is_multiple_of(if bytes < 1 << 30 { 1 << 20 } else { 1 << 30 }) {
        size(bytes)
    } else {
        format!("{} ({} MiB)", size(bytes), bytes.div_ceil(1 << 20))
    }
}

/// A bare `80G` could mean either kind of gigabyte, so a unit is spelled out or absent.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let is_spelled_out =
        text.trim().ends_with(|last: char| last.is_ascii_digit() || last.eq_ignore_ascii_case(&'b'));
    let size = text.trim().parse::<ByteSize>().ok().filter(|_| is_spelled_out);
    size.map(|size| size.0).ok_or_else(|| {
        "a size is a number with a unit written in full, such as 79.5GiB, 512MiB or 80GB".into()
    })
}

pub(crate) fn parse_millis(text: &str) -> Result<f64, String> {
    let millis = text.trim().parse().ok().filter(|millis: &f64| millis.is_finite() && *millis >= 0.0);
    millis.ok_or_else(|| "a time is a number of milliseconds, 0 or more, such as 2000".into())
}

pub(crate) fn millis(millis: f64) -> String {
    format!("{millis:.*} ms", if millis < 10.0 { 2 } else { 0 })
}

/// Such as `1 block` or `2 blocks`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Both ends, or one if they read the same.
pub(crate) fn range<T>((from, to): (T, T), word: impl Fn(T) -> String) -> String {
    let (from, to) = (word(from), word(to));
    if from == to { from } else { format!("{from} to {to}") }
}

pub(crate) fn utilisation(requested: u64, reserved: u64) -> String {
    if reserved == 0 { "-".to_owned() } else { format!("{:.1}%", 100.0 * requested as f64 / reserved as f64) }
}

/// What a row's `line` counts in this trace.
fn unit(trace: &Trace) -> &'static str {
    if trace.recording().is_some() { "event" } else { "line" }
}

pub(crate) fn place(trace: &Trace, line: u32) -> String {
    if line == 0 { "the start".to_owned() } else { format!("{} {line}", unit(trace)) }
}

/// Rows of cells in columns, flush right unless `is_left` says otherwise.
pub(crate) fn columns(rows: &[Vec<String>], is_left: impl Fn(usize) -> bool) -> Vec<String> {
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
    let pad = |(column, cell): (usize, &String)| match is_left(column) {
        true => format!("{cell:<0$}", width(column)),
        false => format!("{cell:>0$}", width(column)),
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("   ").trim_end().to_owned())
        .collect()
}

/// A warning, with the option that deals with it.
pub(crate) fn advice(warning: &Warning) -> String {
    match warning {
        Warning::OomOnAnotherDevice { device, .. } => format!("{warning}: pass --device {device}"),
        _ => warning.to_string(),
    }
}
