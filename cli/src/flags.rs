//! `vmheap flags`.

use std::process::ExitCode;

use clap::Args;
use serde_json::{Map, json};
use vmheap::{Config, Heap, Value};
use vmheap_trace::ReplayError;

use crate::error::Error;
use crate::{json, output, words};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The device's size, on which some defaults depend [default: 80GiB]
    #[arg(long, value_name = "SIZE", value_parser = words::parse_size)]
    capacity: Option<u64>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode, Error> {
    let mut given = Config::from_env()?;
    given.capacity = arguments.capacity;
    let heap = Heap::sim(given.clone()).map_err(ReplayError::Setup)?;
    let mut rows = vec![["flag", "from", "value"].map(String::from).to_vec()];
    let mut object = Map::new();
    for (setting, given) in heap.config().settings().into_iter().zip(given.settings()) {
        let is_derived = given.value == Value::Unset && setting.value != Value::Unset;
        let (source, described) = match (is_set(setting.name), is_derived) {
            (true, _) => ("environment", "the environment".to_owned()),
            (false, true) => ("capacity", format!("the capacity, {}", words::size(heap.capacity()))),
            (false, false) => ("default", "the default".to_owned()),
        };
        // The long values go last, so that they do not stretch the columns.
        rows.push(vec![setting.name.to_owned(), described, setting.value.to_string()]);
        object.insert(
            setting.name.to_owned(),
            json!({ "value": json::setting(setting.value), "source": source }),
        );
    }
    output::print(&match arguments.json {
        true => format!("{:#}", json!(object)),
        false => words::columns(&rows, |_| true).join("\n"),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// An empty value, quoted or not, leaves a flag unset.
fn is_set(name: &str) -> bool {
    let has_content = |value: &str| value.chars().any(|c| !c.is_whitespace() && c != '"' && c != '\'');
    std::env::var_os(name).is_some_and(|value| has_content(&value.to_string_lossy()))
}
