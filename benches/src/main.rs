//! One table: a row per case, and a column per target. `cargo xtask bench-targets` runs this.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use packmat_benches::limits::MultiplyAdd;
use packmat_benches::{Case, Limit, Work, best_seconds, cases, limits, on_one_thread};
use packmat_kernels::Target;
use serde_json::{Value, json};

const BUDGET: Duration = Duration::from_millis(8);
/// Targets take turns, so that a slow moment of the machine does not single one out.
const ROUNDS: usize = 8;

fn main() -> ExitCode {
    let (flags, filters): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|argument| argument == "--json");
    let mut cases = cases();
    cases.retain(|case| filters.is_empty() || filters.iter().any(|part| case.name.contains(part)));
    if cases.is_empty() {
        eprintln!("error: no row's name contains any of {filters:?}");
        return ExitCode::FAILURE;
    }
    on_one_thread(|| if flags.is_empty() { print_table(cases) } else { print_json(cases) });
    ExitCode::SUCCESS
}

/// This CPU's targets and limits.
struct Machine {
    /// The last is `scalar`.
    targets: Vec<Target>,
    /// In operations per second, for each target.
    peaks: [(MultiplyAdd, Vec<f64>); 3],
    /// The best so far for each footprint, since one measurement may fall into a slow moment.
    bandwidths: HashMap<usize, f64>,
}

struct Row {
    name: String,
    unit: &'static str,
    limit: &'static str,
    /// One for each target.
    cells: Vec<Cell>,
}

struct Cell {
    per_second: f64,
    /// Over `scalar`.
    speedup: f64,
    /// Of the limit.
    share: f64,
}

impl Machine {
    fn new() -> Self {
        let targets = Vec::from_iter(Target::supported());
        let peaks = [MultiplyAdd::Floats, MultiplyAdd::Shorts, MultiplyAdd::Bytes]
            .map(|kind| (kind, targets.iter().map(|&target| kind.peak(target)).collect()));
        Self { targets, peaks, bandwidths: HashMap::new() }
    }

    fn measure(&mut self, case: Case) -> Row {
        let seconds = self.time_in_turns((case.prepare)());
        let scalar = seconds[seconds.len() - 1];
        let (limit, least_seconds) = self.least_seconds(&case.limit);
        let cell = |(seconds, least): (&f64, f64)| Cell {
            per_second: case.amount as f64 / seconds,
            speedup: scalar / seconds,
            share: least / seconds,
        };
        let cells = seconds.iter().zip(least_seconds).map(cell).collect();
        Row { name: case.name, unit: case.unit, limit, cells }
    }

    /// The best seconds on each target.
    fn time_in_turns(&self, mut work: Work) -> Vec<f64> {
        let mut seconds = vec![f64::MAX; self.targets.len()];
        for _ in 0..ROUNDS {
            for (best, &target) in seconds.iter_mut().zip(&self.targets) {
                *best = best.min(best_seconds(BUDGET, || work(target)));
            }
        }
        seconds
    }

    /// The limit's name, and the time that it allows on each target.
    fn least_seconds(&mut self, limit: &Limit) -> (&'static str, Vec<f64>) {
        let on_all = |seconds: f64| vec![seconds; self.targets.len()];
        match *limit {
            Limit::Arithmetic(operations, kind) => {
                let name = if kind == MultiplyAdd::Floats { "FMA" } else { "integer peak" };
                let own = self.peaks.iter().filter(|(other, _)| *other == kind);
                let peaks = own.flat_map(|(_, peaks)| peaks);
                (name, peaks.map(|peak| operations as f64 / peak).collect())
            }
            Limit::Copy(bytes) => ("memcpy", on_all(bytes as f64 / limits::copy_bandwidth(bytes))),
            Limit::Read { bytes, footprint } => {
                let best = self.bandwidths.entry(footprint).or_default();
                *best = best.max(limits::read_bandwidth(footprint));
                ("read", on_all(bytes as f64 / *best))
            }
        }
    }

    /// An object with a value for each target.
    fn by_target(&self, values: impl Iterator<Item = Value>) -> Value {
        self.targets.iter().map(|target| target.name()).zip(values).collect()
    }
}

fn print_table(cases: Vec<Case>) {
    fn line(title: &str, cells: impl Iterator<Item = String>) -> String {
        format!("{title:44}{}", cells.map(|cell| format!("{cell:>21}")).collect::<String>())
    }
    let mut machine = Machine::new();
    println!("G per second on one thread (speed-up over scalar, share of the limit)\n");
    println!("{}", line("", machine.targets.iter().map(Target::to_string)));
    let titles = ["FMA peak, FLOP", "16-bit peak, OP", "byte peak, OP"];
    for (title, (_, peaks)) in titles.iter().zip(&machine.peaks) {
        println!("{}", line(title, peaks.iter().map(|peak| format!("{:.1}", peak / 1e9))));
    }
    for case in cases {
        let Row { name, unit, limit, cells } = machine.measure(case);
        let text = |Cell { per_second, speedup, share }| {
            let digits = if per_second < 1e9 { 3 } else { 1 };
            format!("{:.digits$} ({speedup:.1}x, {:.0}%)", per_second / 1e9, 100.0 * share)
        };
        println!("{}  {limit}", line(&format!("{name}, {unit}"), cells.into_iter().map(text)));
    }
}

fn print_json(cases: Vec<Case>) {
    let mut machine = Machine::new();
    let mut rows = Vec::new();
    for case in cases {
        let Row { name, unit, limit, cells } = machine.measure(case);
        let cell = |Cell { per_second, speedup, share }| json!({ "per_second": per_second, "speedup": speedup, "share": share });
        let targets = machine.by_target(cells.into_iter().map(cell));
        rows.push(json!({ "name": name, "unit": unit, "limit": limit, "targets": targets }));
    }
    let [floats, shorts, bytes] = (machine.peaks.each_ref())
        .map(|(_, peaks)| machine.by_target(peaks.iter().map(|&peak| peak.into())));
    println!(
        "{:#}",
        json!({ "fma_peak": floats, "short_peak": shorts, "byte_peak": bytes, "cases": rows })
    );
}
