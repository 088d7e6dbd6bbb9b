//! Counting calls, and making them fail.

use std::collections::HashMap;

use crate::status::Code;

/// A symbol's name without its `_v2` or `_v3`.
pub fn unversioned(symbol: &str) -> &str {
    symbol.split_once("_v").map_or(symbol, |(name, _)| name)
}

/// Whether `filter` selects a call. It is a list of names separated by commas, in which a trailing `*`
/// matches any ending and a leading `!` excludes. The last entry that matches decides.
pub fn selects(filter: &str, symbol: &str) -> bool {
    let name = unversioned(symbol);
    let verdict = |entry: &str| {
        let pattern = entry.trim_start_matches('!');
        let matches = match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == unversioned(pattern),
        };
        matches.then_some(!entry.starts_with('!'))
    };
    filter.rsplit(',').map(str::trim).find_map(verdict).unwrap_or(false)
}

/// Which of the selected calls fail.
pub enum Schedule {
    /// `times` calls in a row, after `skip` have succeeded.
    Counted {
        skip: u64,
        times: u64,
    },
    Random {
        one_in: u64,
        random: fastrand::Rng,
    },
}

impl Schedule {
    fn strikes(&mut self) -> bool {
        match self {
            Self::Counted { times: 0, .. } => return false,
            Self::Counted { skip: 0, times } => *times -= 1,
            Self::Counted { skip, .. } => {
                *skip -= 1;
                return false;
            }
            Self::Random { one_in, random } => return random.u64(..*one_in) == 0,
        }
        true
    }
}

pub struct Fault {
    pub filter: String,
    pub code: Code,
    pub schedule: Schedule,
}

#[derive(Default)]
pub struct Calls {
    pub faults: Vec<Fault>,
    pub failures_injected: u64,
    counts: HashMap<&'static str, u64>,
}

impl Calls {
    /// Counts a call, and returns the code that it must fail with, if any.
    pub fn admit(&mut self, symbol: &'static str) -> Option<Code> {
        *self.counts.entry(symbol).or_default() += 1;
        let mut code = None;
        for fault in &mut self.faults {
            if selects(&fault.filter, symbol) && fault.schedule.strikes() {
                code.get_or_insert(fault.code);
            }
        }
        self.failures_injected += u64::from(code.is_some());
        code
    }

    pub fn count(&self, filter: &str) -> u64 {
        self.counts.iter().filter(|(symbol, _)| selects(filter, symbol)).map(|(_, count)| count).sum()
    }
}
