//! One table: a row per case, and a column per target. `cargo xtask bench-targets` runs this.

use std::collections::HashMap;
use std::time::Duration;

use packmat_benches::limits::MultiplyAdd;
use packmat_benches::{Limit, Work, best_seconds, cases, limits, on_one_thread};
use packmat_kernels::Target;
use serde_json::json;

const BUDGET: Duration = Duration::from_millis(8);
/// Targets take turns, so that a slow moment of the machine does not single one out.
const ROUNDS: usize = 8;
/// The default target counts as behind if it takes this many times as long as another.
const BEHIND: f64 = 1.05;
/// While it seems so, all go on for up to this many rounds in all, to tell a loss from noise.
const MAX_ROUNDS: usize = 60;

fn main() {
    let (flags, filters): (Vec<String>, Vec<String>) =
        std::env::args().skip(1).partition(|argument| argument == "--json");
    on_one_thread(|| run(!flags.is_empty(), &filters));
}

fn run(as_json: bool, filters: &[String]) {
    let targets: Vec<Target> = Target::supported().collect();
    let peaks_of = |instruction: MultiplyAdd| -> Vec<f64> {
        targets.iter().map(|&target| instruction.peak(target)).collect()
    };
    let all_peaks = [MultiplyAdd::Floats, MultiplyAdd::Shorts, MultiplyAdd::Bytes].map(peaks_of);
    if !as_json {
        println!("G per second on one thread (speed-up over scalar, share of the limit)\n");
        println!(
            "{:44}{}",
            "",
            targets.iter().map(|target| format!("{target:>21}")).collect::<String>()
        );
        for (name, peaks) in
            ["FMA peak, FLOP", "16-bit peak, OP", "byte peak, OP"].iter().zip(&all_peaks)
        {
            println!(
                "{name:44}{}",
                peaks.iter().map(|peak| format!("{:21.1}", peak / 1e9)).collect::<String>()
            );
        }
    }
    let mut bandwidths = HashMap::new();
    let mut rows = Vec::new();
    let mut behind = Vec::new();
    for case in cases().into_iter().filter(|case| {
        filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter))
    }) {
        let seconds = time_in_turns((case.prepare)(), &targets);
        if lag(&seconds) > BEHIND {
            behind.push(format!("{} ({:.2})", case.name, lag(&seconds).recip()));
        }
        let (bound, least): (_, Vec<f64>) = match case.limit {
            Limit::Arithmetic(flops, instruction) => {
                let peaks = &all_peaks[instruction as usize];
                (
                    if instruction == MultiplyAdd::Floats { "FMA" } else { "integer peak" },
                    peaks.iter().map(|peak| flops as f64 / peak).collect(),
                )
            }
            Limit::Copy(bytes) => {
                ("memcpy", vec![bytes as f64 / limits::copy_bandwidth(bytes); targets.len()])
            }
            Limit::Read { bytes, footprint } => {
                // The best so far, since one measurement may fall into a slow moment.
                let best: &mut f64 = bandwidths.entry(footprint).or_default();
                *best = best.max(limits::read_bandwidth(footprint));
                let bandwidth = *best;
                ("read", vec![bytes as f64 / bandwidth; targets.len()])
            }
        };
        let cells = (0..targets.len()).map(|i| {
            (
                case.amount as f64 / seconds[i],
                seconds[targets.len() - 1] / seconds[i],
                least[i] / seconds[i],
            )
        });
        if !as_json {
            let cell = |(rate, speedup, share): (f64, f64, f64)| {
                let digits = if rate < 1e9 { 3 } else { 1 };
                format!(
                    "{:>21}",
                    format!("{:.digits$} ({speedup:.1}x, {:.0}%)", rate / 1e9, 100.0 * share)
                )
            };
            println!(
                "{:44}{}  {bound}",
                format!("{}, {}", case.name, case.unit),
                cells.clone().map(cell).collect::<String>()
            );
        }
        let cell = |(target, (rate, speedup, share)): (&Target, _)| {
            (target.name(), json!({ "per_second": rate, "speedup": speedup, "share": share }))
        };
        let cells: serde_json::Value = targets.iter().zip(cells).map(cell).collect();
        rows.push(
            json!({ "name": case.name, "unit": case.unit, "limit": bound, "targets": cells }),
        );
    }
    if as_json {
        let [floats, shorts, bytes] = all_peaks.map(|peaks| -> serde_json::Value {
            targets.iter().map(|target| target.name()).zip(peaks).collect()
        });
        println!(
            "{:#}",
            json!({ "fma_peak": floats, "short_peak": shorts, "byte_peak": bytes, "cases": rows })
        );
    } else {
        let behind = if behind.is_empty() { "none".into() } else { behind.join(", ") };
        println!("\nRows on which {} is over 5% behind another target: {behind}", targets[0]);
    }
}

/// The best seconds on each target.
fn time_in_turns(mut work: Work, targets: &[Target]) -> Vec<f64> {
    let mut seconds = vec![f64::MAX; targets.len()];
    for round in 0..MAX_ROUNDS {
        if round >= ROUNDS && lag(&seconds) <= BEHIND {
            break;
        }
        for (best, &target) in seconds.iter_mut().zip(targets) {
            *best = best.min(best_seconds(BUDGET, || work(target)));
        }
    }
    seconds
}

/// The first target's time over the shortest.
fn lag(seconds: &[f64]) -> f64 {
    seconds[0] / seconds.iter().copied().fold(f64::MAX, f64::min)
}
