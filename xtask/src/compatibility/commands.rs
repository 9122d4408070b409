//! The earlier release's subcommands, flags and JSON keys must all still be there.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Release;
use super::files::MODEL;
use crate::npy;
use crate::shell::Run;

pub(super) fn check(earlier: &Release, present: &Release, folder: &Path) -> Result<()> {
    let mut checked = 0;
    let mut compare = |line: &str, names: fn(&str) -> Result<BTreeSet<String>>| {
        let then = names(&earlier.command(line, folder).read()?)?;
        let now = names(&present.command(line, folder).read()?)?;
        let gone = Vec::from_iter(then.difference(&now));
        ensure!(!then.is_empty(), "nothing was found in the output of `{line}`");
        ensure!(gone.is_empty(), "`{line}` no longer has {gone:?}");
        checked += then.len();
        Ok(())
    };
    for program in ["packmat", "packmat-llm"] {
        for subcommand in subcommands(&earlier.command(&format!("{program} -h"), folder).read()?) {
            compare(&format!("{program} {subcommand} -h"), flags)?;
        }
    }
    fs::write(folder.join("x.npy"), npy::of_f32("(300,)", &[1.0; 300]))?;
    for arguments in reports() {
        compare(&format!("packmat {arguments} --json"), json_keys)?;
    }
    println!("{checked} flags and JSON keys are still there");
    Ok(())
}

/// Each may use the files of those before it.
fn reports() -> [String; 9] {
    [
        format!("pack {MODEL} -o a.sbs --prune experts=0.5"),
        format!("average {MODEL} {MODEL} -o mean.sbs --codec i8"),
        format!("diff {MODEL} a.sbs"),
        "inspect a.sbs".into(),
        "verify a.sbs".into(),
        "unpack a.sbs -o a.safetensors".into(),
        "apply a.sbs up --input x.npy -o y.npy".into(),
        "bench a.sbs".into(),
        "targets".into(),
    ]
}

fn subcommands(help: &str) -> Vec<String> {
    let list = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let rows = list.take_while(|line| !line.is_empty());
    // A description that goes on is indented further.
    let names = rows.filter_map(|row| row.strip_prefix("  ")?.split(' ').next());
    names.filter(|&name| !name.is_empty() && name != "help").map(String::from).collect()
}

fn flags(help: &str) -> Result<BTreeSet<String>> {
    let rows = help.lines().map(|line| line.split([' ', ',']).filter(|word| !word.is_empty()));
    let flags = rows.flat_map(|words| words.take_while(|word| word.starts_with('-')));
    Ok(flags.map(String::from).collect())
}

/// The path to each value that is not null, with its kind.
fn json_keys(text: &str) -> Result<BTreeSet<String>> {
    fn visit(path: &str, value: &Value, keys: &mut BTreeSet<String>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, value)| visit(&format!("{path}.{key}"), value, keys));
            }
            Value::Array(items) => {
                items.iter().for_each(|item| visit(&format!("{path}[]"), item, keys))
            }
            Value::Null => {}
            Value::Bool(_) => _ = keys.insert(format!("{path}: bool")),
            Value::Number(_) => _ = keys.insert(format!("{path}: number")),
            Value::String(_) => _ = keys.insert(format!("{path}: string")),
        }
    }
    let mut keys = BTreeSet::new();
    visit("", &serde_json::from_str(text)?, &mut keys);
    Ok(keys)
}
