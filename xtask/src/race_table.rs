//! The results of the race, as Markdown tables and as a chart.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::charts::bars::{self, Bar};
use crate::markdown;

const BATCHES: [usize; 6] = [1, 4, 8, 16, 32, 256];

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

    /// Its bits, rounded down. Those of one width race each other.
    fn width(&self) -> u8 {
        self.bits as u8
    }

    /// G weights/s for a small batch, and GOP/s for a large one.
    pub(crate) fn speed(&self) -> f64 {
        self.weights_per_second / 1e9 * if self.batch <= 8 { 1.0 } else { 2.0 * self.batch as f64 }
    }
}

#[derive(Deserialize)]
struct Other {
    name: String,
    value: f64,
}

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
            text += &markdown::header(&[
                "",
                "Bits",
                "M=1, G weights/s",
                "M=4",
                "M=8",
                "M=16, GOP/s",
                "M=32",
                "M=256",
                "Error",
            ]);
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

    fn best_peer(&self, heat: &Heat, batch: usize, bits: u8) -> Option<&Product> {
        let peers =
            self.results(heat, batch).filter(|peer| !peer.is_ours() && peer.width() == bits);
        peers.max_by(|a, b| a.speed().total_cmp(&b.speed()))
    }

    /// The speed of each of our kinds under `int8`, over that of the best peer of its width.
    pub(crate) fn ratios(&self) -> String {
        let mut titles = Vec::from(["packmat", "M", "Against"].map(String::from));
        titles.extend(self.heats.iter().map(Heat::title));
        let mut text = markdown::header(&titles);
        let first = &self.heats[0];
        let has_peers = |ours: &&Product| self.best_peer(first, 1, ours.width()).is_some();
        let rounding =
            self.results(first, 1).filter(|ours| ours.is_ours() && ours.kind.ends_with("int8"));
        for ours in rounding.filter(has_peers) {
            for batch in BATCHES {
                let ratio = |heat: &Heat| {
                    let our_speed = self.result(heat, batch, &ours.library, &ours.kind)?.speed();
                    let best = self.best_peer(heat, batch, ours.width())?;
                    Some(format!("{:.2}", our_speed / best.speed()))
                };
                let against = format!("the best {}-bit peer", ours.width());
                let mut cells = vec![ours.kind.clone(), batch.to_string(), against];
                cells.extend(self.heats.iter().map(|heat| ratio(heat).unwrap_or_default()));
                text += &markdown::row(&cells);
            }
        }
        text
    }

    /// What is not a dense product against a peer.
    pub(crate) fn others(&self) -> String {
        let row =
            |Other { name, value }: &Other| markdown::row(&[name.clone(), format!("{value:.2}")]);
        let rows: String = self.others.iter().map(row).collect();
        if rows.is_empty() { rows } else { markdown::header(&["Case", "Measured"]) + &rows }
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
        bars::draw(
            &[
                (1, "Batch 1, one thread: G weights per second"),
                (256, "Batch 256, one thread: G operations per second"),
            ]
            .map(panel),
        )
    }
}

#[test]
fn each_kind_meets_the_best_peer_of_its_width() {
    use serde_json::json;

    let mut lines = vec![json!({ "machine": {
        "shape": [8, 4], "threads": 1, "target": "scalar", "fma_peak": 1.0, "byte_peak": 1.0,
        "bandwidth": 1.0, "peers_use_avx512": false,
    }})];
    let contenders = [
        ("packmat", "i8", 8.25, 1.0),
        ("packmat", "i8 int8", 8.25, 3.0),
        ("packmat", "tcq2 int8", 2.01, 9.0),
        ("ggml", "Q8_0", 8.5, 1.0),
        ("candle", "Q8_0", 8.5, 2.0),
        ("ggml", "Q4_0", 4.5, 8.0),
    ];
    lines.extend(contenders.map(|(library, kind, bits, speed)| {
        json!({ "product": {
            "shape": [8, 4], "threads": 1, "batch": 1, "library": library, "kind": kind,
            "bits": bits, "weights_per_second": speed, "error": 0.0,
        }})
    }));
    let table = Race::new(&lines).unwrap().ratios();
    let rows = Vec::from_iter(table.lines().skip(2));
    assert_eq!(rows.len(), BATCHES.len());
    assert_eq!(rows[0], "| i8 int8 | 1 | the best 8-bit peer | 1.50 |");
}
