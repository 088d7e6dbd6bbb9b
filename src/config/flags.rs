//! The `FLAGS_*` variables: one table, from which they are read and listed.

use std::fmt;
use std::time::Duration;

use super::{Config, GIB, MIB, Prices};
use crate::error::ConfigError;

pub(super) const MEMORY_LIMIT: &str = "FLAGS_gpu_memory_limit_mb";
pub(super) const CHUNK_SIZE: &str = "FLAGS_vmm_chunk_size_in_mb";
pub(super) const PRE_ALLOC: &str = "FLAGS_vmm_pre_alloc_in_mb";
pub(super) const RECORD_LAST_EVENTS: &str = "FLAGS_vmm_record_last_events";
const SLACK_RATIO: &str = "FLAGS_vmm_slack_ratio";
const PRICES: &str = "FLAGS_vmm_prices";

const BOOLEAN: &str = "1 or 0, true or false, on or off, yes or no";
const GIBIBYTES: &str = "a number of GiB, 0 or more, such as 70 or 0.5";
const MEBIBYTES: &str = "a whole number of MiB, 0 or more, written without a unit";
const RATIO: &str = "a number, 0 or more, such as 0.005";
const SECONDS: &str = "a number of seconds above 0, such as 30 or 0.5";
const PRICE_LIST: &str = "a list of times in microseconds, each 0 or more, such as create=20,map=72,unmap=38,release=30,copy=3,copy_per_gib=800";
const COUNT: &str = "a whole number, 0 or more, such as 200000";

/// Paddle's allocator flags that vmheap does not have. Whoever sets one expects an effect.
const PADDLE_ONLY: &[&str] = &[
    "record_alloc_event",
    "use_virtual_memory_auto_growth",
    "use_stream_safe_cuda_allocator",
    "gpu_allocator_retry_time",
    "offload_retry_times",
    "native_compact",
    "dump_vmm_allocation_info",
    "vmm_small_pool_pre_alloc_in_mb",
    "vmm_large_pool_pre_alloc_in_mb",
    "vmm_small_pool_min_growth_size_in_mb",
    "vmm_large_pool_min_growth_size_in_mb",
    "use_vmm_auto_growth_best_fit_allocator_v2",
    "vmm_v2_remap_on_oom",
    "vmm_v2_large_pool_handle_size_in_mb",
    "use_multi_scale_virtual_memory_auto_growth",
];

/// A flag and its value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Setting {
    /// The variable's name.
    pub name: &'static str,
    /// Its value, in the flag's unit.
    pub value: Value,
}

/// A flag's value. It prints as the variable would be written.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// Left for the heap to choose, or off.
    Unset,
    /// A switch.
    Bool(bool),
    /// A size or a ratio.
    Number(f64),
    /// A path or a list.
    Text(String),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unset => Ok(()),
            Self::Bool(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

struct Flag {
    name: &'static str,
    allowed: &'static str,
    set: fn(&mut Config, &str) -> Option<()>,
    get: fn(&Config) -> Value,
}

/// A row of the table: the field takes what `$parse` returns, and `$show` gets the field.
macro_rules! flag {
    ($name:expr, $field:ident, $allowed:expr, $parse:expr, $show:expr) => {
        Flag {
            name: $name,
            allowed: $allowed,
            set: |config, text| $parse(text).map(|value| config.$field = value),
            get: |config| $show(config.$field.clone()),
        }
    };
}

const FLAGS: &[Flag] = &[
    flag!("FLAGS_enable_compact_mem", enable_compact, BOOLEAN, boolean, Value::Bool),
    flag!("FLAGS_max_reserved_threshold_in_gb", max_reserved_threshold, GIBIBYTES, gibibytes, show_gib),
    flag!("FLAGS_cur_allocated_threshold_in_gb", cur_allocated_threshold, GIBIBYTES, gibibytes, show_gib),
    flag!("FLAGS_try_allocate", try_allocate, BOOLEAN, boolean, Value::Bool),
    flag!(MEMORY_LIMIT, memory_limit, MEBIBYTES, limit, |it: Option<u64>| show_mib(it.unwrap_or(0))),
    flag!("FLAGS_vmm_remap", remap, BOOLEAN, boolean, Value::Bool),
    flag!("FLAGS_vmm_late_unmap", late_unmap, BOOLEAN, boolean, Value::Bool),
    flag!(SLACK_RATIO, slack_ratio, RATIO, number, Value::Number),
    flag!(CHUNK_SIZE, chunk_size, MEBIBYTES, |it| mebibytes(it).map(Some), |it: Option<u64>| it
        .map_or(Value::Unset, show_mib)),
    flag!("FLAGS_vmm_small_pool_size_in_mb", small_threshold, MEBIBYTES, mebibytes, show_mib),
    flag!(PRE_ALLOC, pre_alloc, MEBIBYTES, mebibytes, show_mib),
    flag!(PRICES, prices, PRICE_LIST, prices, |it: Prices| Value::Text(it.to_string())),
    flag!("FLAGS_vmm_record_dir", record_dir, "a folder", |it: &str| Some(Some(it.into())), show_path),
    flag!(RECORD_LAST_EVENTS, record_last_events, COUNT, |it: &str| it.parse().ok(), show_count),
    flag!("FLAGS_vmm_exportable", exportable, BOOLEAN, boolean, Value::Bool),
    flag!("FLAGS_vmm_share_dir", share_dir, "a folder", |it: &str| Some(Some(it.into())), show_path),
    flag!("FLAGS_vmm_share_timeout_in_s", share_timeout, SECONDS, seconds, show_seconds),
];

fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn is_amount(number: &f64) -> bool {
    number.is_finite() && *number >= 0.0
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(is_amount)
}

fn gibibytes(text: &str) -> Option<Option<u64>> {
    number(text).map(|gib| Some((gib * GIB as f64) as u64))
}

fn mebibytes(text: &str) -> Option<u64> {
    text.parse::<u64>().ok()?.checked_mul(MIB)
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(number(text)?).ok().filter(|time| !time.is_zero())
}

fn limit(text: &str) -> Option<Option<u64>> {
    mebibytes(text).map(|bytes| (bytes > 0).then_some(bytes))
}

fn prices(text: &str) -> Option<Prices> {
    let mut prices = Prices::default();
    for pair in text.split(',') {
        let (name, value) = pair.split_once('=')?;
        *prices.fields().into_iter().find(|field| field.0 == name.trim())?.1 = number(value.trim())?;
    }
    Some(prices)
}

fn show_gib(bytes: Option<u64>) -> Value {
    bytes.map_or(Value::Unset, |bytes| Value::Number(bytes as f64 / GIB as f64))
}

fn show_count(count: usize) -> Value {
    Value::Number(count as f64)
}

fn show_mib(bytes: u64) -> Value {
    Value::Number(bytes as f64 / MIB as f64)
}

fn show_seconds(time: Duration) -> Value {
    Value::Number(time.as_secs_f64())
}

fn show_path(path: Option<std::path::PathBuf>) -> Value {
    path.map_or(Value::Unset, |path| Value::Text(path.display().to_string()))
}

impl Prices {
    fn fields(&mut self) -> [(&'static str, &mut f64); 6] {
        let Self { create, map, unmap, release, copy, copy_per_gib } = self;
        [
            ("create", create),
            ("map", map),
            ("unmap", unmap),
            ("release", release),
            ("copy", copy),
            ("copy_per_gib", copy_per_gib),
        ]
    }
}

impl fmt::Display for Prices {
    /// As `FLAGS_vmm_prices` takes them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&{ *self }.fields().map(|(name, value)| format!("{name}={value}")).join(","))
    }
}

/// Drops the spaces and quotes that shells and `.env` files leave around a value.
fn unquote(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
}

impl Config {
    /// The defaults, changed by this process's `FLAGS_*` variables. Nothing else in vmheap reads them.
    pub fn from_env() -> Result<Self, ConfigError> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::from_vars(std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))))
    }

    /// The defaults, changed by these variables. An empty value is unset. A name that is not ours is
    /// ignored, with a warning through `tracing` if it looks meant for us.
    ///
    /// ```
    /// let config = vmheap::Config::from_vars([("FLAGS_vmm_remap", "off")])?;
    /// assert!(!config.remap);
    /// # Ok::<(), vmheap::ConfigError>(())
    /// ```
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, ConfigError> {
        let mut config = Self::default();
        for (name, value) in vars {
            let (name, value) = (name.as_ref(), unquote(value.as_ref()));
            match FLAGS.iter().find(|flag| flag.name == name) {
                _ if value.is_empty() => {}
                Some(flag) => (flag.set)(&mut config, value)
                    .ok_or_else(|| ConfigError::new(name, value, flag.allowed))?,
                None => warn_if_meant_for_us(name),
            }
        }
        Ok(config)
    }

    /// Every flag with its value here. [`Heap::config`](crate::Heap::config) fills in those that are unset.
    pub fn settings(&self) -> Vec<Setting> {
        FLAGS.iter().map(|flag| Setting { name: flag.name, value: (flag.get)(self) }).collect()
    }

    /// The typed settings can hold numbers that the flags would have refused.
    pub(super) fn check_numbers(&self) -> Result<(), ConfigError> {
        if !is_amount(&self.slack_ratio) {
            Err(ConfigError::new(SLACK_RATIO, self.slack_ratio, RATIO))
        } else if !{ self.prices }.fields().iter().all(|(_, price)| is_amount(price)) {
            Err(ConfigError::new(PRICES, self.prices, PRICE_LIST))
        } else {
            Ok(())
        }
    }
}

fn warn_if_meant_for_us(name: &str) {
    let lower = name.to_ascii_lowercase();
    let distance = |flag: &&Flag| strsim::osa_distance(&lower, &flag.name.to_ascii_lowercase());
    if name.strip_prefix("FLAGS_").is_some_and(|name| PADDLE_ONLY.contains(&name)) {
        tracing::warn!(
            "{name} is ignored: it is one of Paddle's allocator flags that vmheap does not have; see FLAGS.md"
        );
    } else if lower.starts_with("flag")
        && let Some(flag) = FLAGS.iter().min_by_key(distance).filter(|flag| distance(flag) <= 3)
    {
        tracing::warn!("{name} is ignored: did you mean {}?", flag.name);
    }
}
