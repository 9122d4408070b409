//! Attention for a long prompt beside the CPU's peak, and for one query beside the speed of memory.

use std::hint::black_box;

use bytemuck::cast_slice;
use packmat_benches::inputs::{aligned, gaussian};
use packmat_benches::limits::{MultiplyAdd, PREFETCH_DISTANCES, read};
use packmat_codecs::round_to_f16;
use packmat_kernels::attention::{Attention, Cache, CacheType, Heads, KeysAndValues};
use packmat_kernels::tensor::{Buffer, f16};
use packmat_kernels::{Engine, Precision, Rows, RowsMut, Target, on_this_thread};

use crate::turns::best_of;

const TOKENS: [usize; 3] = [128, 4096, 16_384];
/// Those of SmolLM2-360M, of SmolLM2-1.7B, of Llama 3 8B and of Gemma 3 4B.
const SHAPES: [Shape; 4] = [
    Shape { heads: 15, shared_heads: 5, head_len: 64 },
    Shape { heads: 32, shared_heads: 32, head_len: 64 },
    Shape { heads: 32, shared_heads: 8, head_len: 128 },
    Shape { heads: 8, shared_heads: 4, head_len: 256 },
];
/// The queries of a prompt that a model reads at a time.
const BATCH: usize = 512;
/// So many bytes of keys and values do not stay in the CPU's caches.
const UNCACHED_BYTES: usize = 192 << 20;
const TURNS: usize = 5;

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    shared_heads: usize,
    head_len: usize,
}

/// The keys and values of one layer, in the three forms that are timed.
struct Layer {
    caches: [Cache; 2],
    keys: Buffer,
    values: Buffer,
}

impl Layer {
    fn new(Shape { shared_heads, head_len, .. }: Shape, tokens: usize) -> Self {
        let width = shared_heads * head_len;
        let numbers = gaussian(2 * tokens * width, 1.0);
        let (keys, values) = numbers.split_at(tokens * width);
        let caches = [CacheType::F16, CacheType::I8].map(|kind| {
            let mut cache = Cache::new(kind, shared_heads, head_len).unwrap();
            cache.push(Rows::new(keys, width).unwrap(), Rows::new(values, width).unwrap()).unwrap();
            cache
        });
        let [keys, values] = [keys, values].map(|numbers| {
            let mut halves = vec![f16::ZERO; numbers.len()];
            round_to_f16(Target::default(), numbers, &mut halves);
            aligned(&halves)
        });
        Self { caches, keys, values }
    }

    fn copy(&self) -> Self {
        Self {
            caches: self.caches.clone(),
            keys: aligned(&self.keys),
            values: aligned(&self.values),
        }
    }

    /// The forms are the cache in f16, the cache in bytes, and rows of f16 as llama.cpp has them.
    fn attend(
        &self,
        shape: Shape,
        form: usize,
        precision: Precision,
        queries: &[f32],
        out: &mut [f32],
    ) {
        let heads = |bytes| {
            let rows =
                Rows::<f16>::new(cast_slice(bytes), shape.shared_heads * shape.head_len).unwrap();
            Heads::side_by_side(rows, shape.head_len).unwrap()
        };
        let rows = || KeysAndValues::new(heads(&self.keys), heads(&self.values)).unwrap();
        let source = self.caches.get(form).map_or_else(rows, KeysAndValues::from);
        let width = shape.heads * shape.head_len;
        let queries =
            Heads::side_by_side(Rows::new(queries, width).unwrap(), shape.head_len).unwrap();
        let job = Attention::causal().precision(precision).job(
            queries,
            source,
            RowsMut::new(out, width).unwrap(),
        );
        Engine::new().attend(&mut [job.unwrap()]);
    }
}

pub(crate) fn run() {
    println!(
        "| Heads | Tokens | Prompt, exact | Prompt, `int8` | One query |\n| --- | --- | --- | --- | --- |"
    );
    for (shape, tokens) in SHAPES.into_iter().flat_map(|shape| TOKENS.map(|tokens| (shape, tokens)))
    {
        let Shape { heads, shared_heads, head_len } = shape;
        let layer = Layer::new(shape, tokens);
        let cells = on_this_thread(|| {
            let [exact, rounded] = [Precision::Exact, Precision::Int8]
                .map(|precision| prompt(shape, &layer, precision));
            format!("{exact} | {rounded} | {}", one_query(shape, &layer))
        });
        println!("| {heads} on {shared_heads} of {head_len} | {tokens} | {cells} |");
    }
}

/// The last batch of a prompt: GOP/s on the cache in f16 and on rows, and their shares of the peak.
fn prompt(shape: Shape, layer: &Layer, precision: Precision) -> String {
    let tokens = layer.caches[0].len();
    let batch = BATCH.min(tokens);
    let queries = gaussian(batch * shape.heads * shape.head_len, 1.0);
    let mut out = queries.clone();
    let instruction = MultiplyAdd::of(precision);
    let [peak, on_cache, on_rows] = best_of(TURNS, |contender, _| match contender {
        0 => instruction.run(Target::default()),
        _ => layer.attend(shape, 2 * (contender - 1), precision, &queries, &mut out),
    });
    let pairs = batch * (2 * tokens - batch + 1) / 2;
    let [on_cache, on_rows] = [on_cache, on_rows]
        .map(|seconds| (4 * pairs * shape.heads * shape.head_len) as f64 / seconds);
    let peak = instruction.operations(Target::default()) as f64 / peak;
    format!(
        "{:.0}, {:.0}: {:.2}, {:.2}",
        on_cache / 1e9,
        on_rows / 1e9,
        on_cache / peak,
        on_rows / peak
    )
}

/// GB/s in each form, and their shares of a plain loop's.
fn one_query(shape: Shape, layer: &Layer) -> String {
    let numbers = (layer.keys.len() + layer.values.len()) / size_of::<f16>();
    let copies = UNCACHED_BYTES.div_ceil(size_of::<f16>() * numbers);
    let layers: Vec<_> = (0..copies).map(|_| layer.copy()).collect();
    let plain = aligned(&vec![1u8; UNCACHED_BYTES]);
    let query = gaussian(shape.heads * shape.head_len, 1.0);
    let mut out = query.clone();
    let [in_f16, in_bytes, in_rows, near, far] = best_of(TURNS, |contender, _| match contender {
        0..3 => layers.iter().for_each(|layer| {
            layer.attend(shape, contender, Precision::Int8, &query, black_box(&mut out))
        }),
        _ => read(&plain, PREFETCH_DISTANCES[contender - 3]),
    });
    let limit = UNCACHED_BYTES as f64 / near.min(far);
    let speeds = [(2, in_f16), (1, in_bytes), (2, in_rows)]
        .map(|(size, seconds)| (size * numbers * layers.len()) as f64 / seconds);
    let [in_gigabytes, shares] = [(1e9, 0), (limit, 2)]
        .map(|(unit, digits)| speeds.map(|speed| format!("{:.digits$}", speed / unit)).join(", "));
    format!("{in_gigabytes}: {shares}")
}
