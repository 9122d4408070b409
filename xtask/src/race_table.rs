//! The results of the race, as Markdown tables and as a chart.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::chart::{self, Bar};
use crate::peers::SHAPES;

#[derive(Deserialize)]
struct Machine {
    target: String,
    fma_peak: f64,
    bandwidth: f64,
    ggml_avx2: u8,
    ggml_avx512: u8,
}

#[derive(Deserialize)]
struct Product {
    shape: [usize; 2],
    threads: usize,
    batch: usize,
    library: String,
    kind: String,
    bits: f64,
    weights_per_second: f64,
    share: f64,
    error: f64,
}

impl Product {
    fn is_ours(&self) -> bool {
        self.library == "packmat"
    }

    /// G weights/s for a small batch, and GFLOP/s for a large one.
    fn speed(&self) -> f64 {
        self.weights_per_second / 1e9 * if self.batch <= 4 { 1.0 } else { 2.0 * self.batch as f64 }
    }
}

#[derive(Deserialize)]
struct Other {
    name: String,
    value: f64,
    goal: Option<f64>,
}

/// What a speed is divided by.
#[derive(Clone, Copy)]
enum Against {
    FmaPeak,
    Best(&'static str, fn(&Product) -> bool),
}

const GGML_F16: Against =
    Against::Best("ggml F16", |peer| peer.library == "ggml" && peer.bits == 16.0);
const GGML_8: Against =
    Against::Best("ggml Q8_0", |peer| peer.library == "ggml" && peer.bits == 8.5);
const GGML_4: Against =
    Against::Best("ggml's best 4.5-bit", |peer| peer.library == "ggml" && peer.bits == 4.5);
const EXACT: &[&str] = &["f32", "f16", "bf16", "i8", "sfp", "nuq"];

/// The batch, our kinds, of which the slowest counts, the measure, and the ratio to reach.
const GOALS: [(usize, &[&str], Against, f64); 13] = [
    (1, &["bf16", "f16"], GGML_F16, 1.4),
    (1, &["i8"], GGML_8, 1.3),
    (1, &["i8 fast"], GGML_8, 1.3),
    (1, &["sfp"], GGML_8, 1.15),
    (1, &["nuq"], GGML_4, 0.8),
    (1, &["nuq fast"], GGML_4, 1.0),
    (4, &["bf16", "f16"], GGML_F16, 1.2),
    (4, &["i8", "sfp"], GGML_8, 1.2),
    (4, &["nuq fast"], Against::Best("the best 4.5-bit peer", |peer| peer.bits == 4.5), 1.2),
    (32, EXACT, Against::FmaPeak, 0.75),
    (256, EXACT, Against::FmaPeak, 0.85),
    (256, EXACT, Against::Best("the best f32 or F16 peer", |peer| peer.bits >= 16.0), 1.0),
    (
        256,
        &["i8 fast", "nuq fast"],
        Against::Best("the best quantized peer", |peer| peer.bits < 16.0),
        1.1,
    ),
];

pub(crate) struct Race {
    machine: Machine,
    products: Vec<Product>,
    others: Vec<Other>,
}

/// A miss stands in bold.
fn cell(value: f64, goal: f64) -> String {
    if value < goal { format!("**{value:.2}**") } else { format!("{value:.2}") }
}

fn heats() -> impl Iterator<Item = ([usize; 2], usize)> {
    [1, 2].into_iter().flat_map(|threads| SHAPES.map(|shape| (shape, threads)))
}

impl Race {
    pub(crate) fn new(lines: &[Value]) -> Result<Self> {
        fn all<'a, T: Deserialize<'a>>(lines: &'a [Value], key: &str) -> Result<Vec<T>> {
            lines
                .iter()
                .filter_map(|line| line.get(key))
                .map(|value| Ok(T::deserialize(value)?))
                .collect()
        }
        let machine = all::<Machine>(lines, "machine")?
            .into_iter()
            .max_by(|a, b| a.fma_peak.total_cmp(&b.fma_peak));
        Ok(Self {
            machine: machine.context("nothing was measured")?,
            products: all(lines, "product")?,
            others: all(lines, "other")?,
        })
    }

    fn heat(
        &self,
        (shape, threads): ([usize; 2], usize),
        batch: usize,
    ) -> impl Iterator<Item = &Product> {
        self.products.iter().filter(move |product| {
            (product.shape, product.threads, product.batch) == (shape, threads, batch)
        })
    }

    pub(crate) fn measurements(&self) -> String {
        let mut text = String::new();
        for heat @ ([rows, cols], threads) in heats() {
            text += &format!(
                "\n{rows}×{cols}, threads: {threads}. In brackets, the share of the machine's limit.\n\n"
            );
            text += "| | M=1, G weights/s | M=4 | M=32, GFLOP/s | M=256 | Error |\n| --- | --- | --- | --- | --- | --- |\n";
            for (index, Product { library, kind, .. }) in self.heat(heat, 1).enumerate() {
                let results = || {
                    [1, 4, 32, 256]
                        .into_iter()
                        .filter_map(|batch| self.heat(heat, batch).nth(index))
                };
                let speeds: String = results()
                    .map(|result| {
                        format!(" {:.1} ({:.0}%) |", result.speed(), 100.0 * result.share)
                    })
                    .collect();
                text += &format!(
                    "| {library} {kind} |{speeds} {:.0e} |\n",
                    results().map(|result| result.error).fold(0.0, f64::max)
                );
            }
        }
        text
    }

    pub(crate) fn goals(&self) -> String {
        let Machine { target, fma_peak, bandwidth, ggml_avx2, ggml_avx512 } = &self.machine;
        let mut text = format!(
            "packmat on {target}; ggml with AVX2 = {ggml_avx2} and AVX-512 = {ggml_avx512}. "
        );
        text += &format!(
            "One thread does {:.0} GFLOP/s and reads {:.0} GB/s. Misses are bold.\n\n| Case | Against | Goal |",
            fma_peak / 1e9,
            bandwidth / 1e9
        );
        text.extend(heats().map(|([rows, cols], threads)| {
            format!(" {rows}×{cols}{} |", if threads > 1 { ", 2 threads" } else { "" })
        }));
        text += &format!("\n|{}\n", " --- |".repeat(3 + heats().count()));
        for (batch, kinds, against, goal) in GOALS {
            let ratio = |heat| {
                let ours = self
                    .heat(heat, batch)
                    .filter(|product| product.is_ours() && kinds.contains(&product.kind.as_str()));
                let theirs = match against {
                    Against::FmaPeak => heat.1 as f64 * fma_peak / 1e9,
                    Against::Best(_, counts) => self
                        .heat(heat, batch)
                        .filter(|peer| !peer.is_ours() && counts(peer))
                        .map(Product::speed)
                        .fold(0.0, f64::max),
                };
                format!(
                    " {} |",
                    cell(ours.map(Product::speed).fold(f64::MAX, f64::min) / theirs, goal)
                )
            };
            let (kinds, name) = (
                if kinds == EXACT { "any codec, exact".into() } else { kinds.join(", ") },
                if let Against::Best(name, _) = against { name } else { "the FMA peak" },
            );
            text += &format!(
                "| M={batch}, {kinds} | {name} | {goal} |{}\n",
                heats().map(ratio).collect::<String>()
            );
        }

        text += "\n| Case | Goal | Measured |\n| --- | --- | --- |\n";
        let ours = |threads| {
            self.products
                .iter()
                .filter(move |product| product.is_ours() && product.threads == threads)
        };
        let gain = ours(2)
            .zip(ours(1))
            .map(|(two, one)| two.speed() / one.speed())
            .fold(f64::MAX, f64::min);
        text +=
            &format!("| Two threads against one: the worst case | 1.00 | {} |\n", cell(gain, 1.0));
        for Other { name, value, goal } in &self.others {
            text += &format!(
                "| {name} | {} | {} |\n",
                goal.map_or(String::new(), |goal| format!("{goal:.2}")),
                cell(*value, goal.unwrap_or(0.0))
            );
        }
        text
    }

    /// Our common kinds, beside the best peer at each width.
    pub(crate) fn chart(&self) -> String {
        let panel = |(batch, title): (usize, &str)| {
            let (all, mut bars) = (|| self.heat((SHAPES[0], 1), batch), Vec::new());
            for (kinds, bits) in [
                (&["bf16"][..], 16.0..33.0),
                (&["i8", "i8 fast"], 8.0..9.0),
                (&["nuq", "nuq fast"], 4.0..5.0),
            ] {
                let ours = all()
                    .filter(|product| product.is_ours() && kinds.contains(&product.kind.as_str()));
                let best = all()
                    .filter(|peer| !peer.is_ours() && bits.contains(&peer.bits))
                    .max_by(|a, b| a.speed().total_cmp(&b.speed()));
                bars.extend(ours.chain(best).map(|product| {
                    let (label, value) =
                        (format!("{} {}", product.library, product.kind), product.speed());
                    Bar { label, value, text: format!("{value:.1}"), ours: product.is_ours() }
                }));
            }
            (title.to_owned(), bars)
        };
        chart::bars(
            &[
                (1, "Batch 1, one thread: G weights per second"),
                (256, "Batch 256, one thread: GFLOP per second"),
            ]
            .map(panel),
        )
    }
}
