//! The results of the race, as Markdown tables and as a chart.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::chart::{self, Bar};

const BATCHES: [usize; 4] = [1, 4, 32, 256];

/// One shape on one number of threads, and the machine's limits at that time.
#[derive(Deserialize)]
struct Heat {
    shape: [usize; 2],
    threads: usize,
    target: String,
    /// Of one thread.
    fma_peak: f64,
    byte_peak: f64,
    /// Of all the threads.
    bandwidth: f64,
    peers_use_avx512: bool,
}

impl Heat {
    fn title(&self) -> String {
        let [rows, cols] = self.shape;
        match self.threads {
            1 => format!("{rows}×{cols}"),
            threads => format!("{rows}×{cols}, {threads} threads"),
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct Product {
    shape: [usize; 2],
    threads: usize,
    pub(crate) batch: usize,
    pub(crate) library: String,
    kind: String,
    bits: f64,
    weights_per_second: f64,
    error: f64,
}

impl Product {
    fn is_ours(&self) -> bool {
        self.library == "packmat"
    }

    /// G weights/s for a small batch, and GOP/s for a large one.
    pub(crate) fn speed(&self) -> f64 {
        self.weights_per_second / 1e9 * if self.batch <= 4 { 1.0 } else { 2.0 * self.batch as f64 }
    }
}

#[derive(Deserialize)]
struct Other {
    name: String,
    value: f64,
}

/// What a speed is divided by.
#[derive(Clone, Copy)]
enum Against {
    ReadLimit,
    FmaPeak,
    BytePeak,
    /// The best peer of this many bits, or up to one more.
    Peers(u8),
    /// The same codec under `fast`.
    Fast,
    /// Another of our kinds.
    Kind(&'static str),
}

impl Against {
    fn name(self) -> String {
        match self {
            Self::ReadLimit => "the read limit".into(),
            Self::FmaPeak => "the FMA peak".into(),
            Self::BytePeak => "the byte peak".into(),
            Self::Peers(bits) => format!("the best {bits}-bit peer"),
            Self::Fast => "`fast`".into(),
            Self::Kind(kind) => kind.into(),
        }
    }
}

/// Our kinds, of which the slowest counts, at some batches.
struct Comparison {
    kinds: &'static [&'static str],
    batches: &'static [usize],
    against: Against,
}

const COMPARISONS: [Comparison; 13] = [
    Comparison { kinds: &["i8 int8"], batches: &[1], against: Against::ReadLimit },
    Comparison { kinds: &["i8 int8"], batches: &BATCHES, against: Against::Peers(8) },
    Comparison { kinds: &["nuq int8"], batches: &BATCHES, against: Against::Peers(4) },
    Comparison { kinds: &["tcq4 int8"], batches: &[1], against: Against::ReadLimit },
    Comparison { kinds: &["tcq4 int8"], batches: &BATCHES, against: Against::Peers(4) },
    Comparison { kinds: &["tcq3 int8"], batches: &BATCHES, against: Against::Kind("tcq4 int8") },
    Comparison { kinds: &["tcq2 int8"], batches: &BATCHES, against: Against::Kind("tcq4 int8") },
    Comparison { kinds: &["tcq5 int8"], batches: &BATCHES, against: Against::Kind("i8 int8") },
    Comparison { kinds: &["i8 int8", "nuq int8"], batches: &[256], against: Against::BytePeak },
    Comparison {
        kinds: &["sfp int8", "bf16 int8", "f16 int8"],
        batches: &BATCHES,
        against: Against::Fast,
    },
    Comparison { kinds: &["bf16", "f16"], batches: &[1, 4], against: Against::Peers(16) },
    Comparison {
        kinds: &["bf16 int8", "f16 int8"],
        batches: &[32, 256],
        against: Against::Peers(16),
    },
    Comparison {
        kinds: &["f32", "f16", "bf16", "i8", "sfp", "nuq"],
        batches: &[32, 256],
        against: Against::FmaPeak,
    },
];

pub(crate) struct Race {
    heats: Vec<Heat>,
    products: Vec<Product>,
    others: Vec<Other>,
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
        let heats: Vec<Heat> = all(lines, "machine")?;
        ensure!(!heats.is_empty(), "nothing was measured");
        Ok(Self { heats, products: all(lines, "product")?, others: all(lines, "other")? })
    }

    fn results(&self, heat: &Heat, batch: usize) -> impl Iterator<Item = &Product> {
        let wanted = (heat.shape, heat.threads, batch);
        self.products
            .iter()
            .filter(move |product| (product.shape, product.threads, product.batch) == wanted)
    }

    fn result(&self, heat: &Heat, batch: usize, library: &str, kind: &str) -> Option<&Product> {
        self.results(heat, batch).find(|product| product.library == library && product.kind == kind)
    }

    /// Every contender's speeds.
    pub(crate) fn measurements(&self) -> String {
        let mut text = String::new();
        for heat in &self.heats {
            text += &format!(
                "\n{}. packmat runs on {}, and the peers {} AVX-512. Reading runs at {:.0} GB/s. One thread \
                 peaks at {:.0} GFLOP/s, and at {:.0} GOP/s on bytes.\n\n",
                heat.title(),
                heat.target,
                if heat.peers_use_avx512 { "with" } else { "without" },
                heat.bandwidth / 1e9,
                heat.fma_peak / 1e9,
                heat.byte_peak / 1e9,
            );
            text += "| | Bits | M=1, G weights/s | M=4 | M=32, GOP/s | M=256 | Error |\n";
            text += &format!("|{}\n", " --- |".repeat(7));
            for Product { library, kind, bits, .. } in self.results(heat, 1) {
                let results = BATCHES.map(|batch| self.result(heat, batch, library, kind));
                let speeds = results.map(|result| {
                    result.map_or(String::new(), |result| format!("{:.1}", result.speed()))
                });
                let error = results.iter().flatten().map(|result| result.error).fold(0.0, f64::max);
                text += &format!(
                    "| {library} {kind} | {bits:.2} | {} | {error:.0e} |\n",
                    speeds.join(" | ")
                );
            }
        }
        text
    }

    fn ratio(&self, heat: &Heat, ours: &Product, against: Against) -> f64 {
        let threads = heat.threads as f64;
        let our_speed = |kind: &str| {
            self.result(heat, ours.batch, &ours.library, kind).map_or(f64::NAN, Product::speed)
        };
        let theirs = match against {
            Against::ReadLimit => heat.bandwidth / 1e9 * 8.0 / ours.bits,
            Against::FmaPeak => threads * heat.fma_peak / 1e9,
            Against::BytePeak => threads * heat.byte_peak / 1e9,
            Against::Peers(bits) => {
                self.best_peer(heat, ours.batch, bits).map_or(f64::NAN, Product::speed)
            }
            Against::Fast => our_speed(&ours.kind.replace("int8", "fast")),
            Against::Kind(kind) => our_speed(kind),
        };
        ours.speed() / theirs
    }

    fn best_peer(&self, heat: &Heat, batch: usize, bits: u8) -> Option<&Product> {
        let peers =
            self.results(heat, batch).filter(|peer| !peer.is_ours() && peer.bits as u8 == bits);
        peers.max_by(|a, b| a.speed().total_cmp(&b.speed()))
    }

    /// Our speeds over those of the best peers, and over the machine's limits.
    pub(crate) fn ratios(&self) -> String {
        let titles: Vec<String> = self.heats.iter().map(Heat::title).collect();
        let mut text = format!(
            "| packmat | M | Against | {} |\n|{}\n",
            titles.join(" | "),
            " --- |".repeat(3 + titles.len())
        );
        for Comparison { kinds, batches, against } in COMPARISONS {
            for &batch in batches {
                text += &format!("| {} | {batch} | {} |", kinds.join(", "), against.name());
                for heat in &self.heats {
                    let ours =
                        kinds.iter().filter_map(|kind| self.result(heat, batch, "packmat", kind));
                    let least =
                        ours.map(|ours| self.ratio(heat, ours, against)).fold(f64::NAN, f64::min);
                    text += &format!(" {least:.2} |");
                }
                text += "\n";
            }
        }
        text
    }

    /// What is not a dense product against a peer.
    pub(crate) fn others(&self) -> String {
        let mut text = String::from("| Case | Measured |\n| --- | --- |\n");
        let gain = |heat: &Heat, ours: &Product| {
            let alone =
                self.heats.iter().find(|other| other.shape == heat.shape && other.threads == 1)?;
            Some(ours.speed() / self.result(alone, ours.batch, &ours.library, &ours.kind)?.speed())
        };
        let shared = self.heats.iter().filter(|heat| heat.threads > 1);
        let gains = shared.flat_map(|heat| {
            let ours = BATCHES
                .into_iter()
                .flat_map(|batch| self.results(heat, batch))
                .filter(|product| product.is_ours());
            ours.filter_map(move |ours| gain(heat, ours))
        });
        if let Some(least) = gains.reduce(f64::min) {
            text += &format!("| More threads against one, at worst | {least:.2} |\n");
        }
        for Other { name, value } in &self.others {
            text += &format!("| {name} | {value:.2} |\n");
        }
        text
    }

    /// Our common kinds, beside the best peer at each width.
    pub(crate) fn chart(&self) -> String {
        let panel = |(batch, title): (usize, &str)| {
            let heat = &self.heats[0];
            let mut bars = Vec::new();
            for (kinds, bits) in [
                (["bf16", "bf16 int8"], 16),
                (["i8 fast", "i8 int8"], 8),
                (["nuq int8", "tcq4 int8"], 4),
            ] {
                let ours =
                    kinds.into_iter().filter_map(|kind| self.result(heat, batch, "packmat", kind));
                let best = self.best_peer(heat, batch, bits);
                bars.extend(ours.chain(best).map(|product| {
                    let label = format!("{} {}", product.library, product.kind);
                    let value = product.speed();
                    Bar { label, value, text: format!("{value:.1}"), ours: product.is_ours() }
                }));
            }
            (title.to_owned(), bars)
        };
        chart::bars(
            &[
                (1, "Batch 1, one thread: G weights per second"),
                (256, "Batch 256, one thread: G operations per second"),
            ]
            .map(panel),
        )
    }
}
