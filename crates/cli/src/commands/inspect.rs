use std::path::PathBuf;

use packmat_formats::edgetpu::{self, Layer};
use packmat_formats::{Format, gemma::ModelConfig, gguf};
use packmat_tensor::counted;
use packmat_tensor::{Entry, Store, WeightFile};
use serde_json::{Value, json};
use std::collections::HashSet;

use crate::Host;
use crate::arguments::wrong_usage;
use crate::names::Only;
use crate::report::{Report, sections, size, table};
use crate::source::{Reading, read_file};

/// List the tensors, metadata and config of a file, or the layers of an Edge TPU model
#[derive(clap::Args)]
#[command(after_help = "Example:\n  packmat inspect model.sbs")]
pub(crate) struct Inspect {
    /// Anything that packmat reads
    file: PathBuf,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    reading: Reading,
}

impl Inspect {
    pub(crate) fn run(self, host: &dyn Host) -> anyhow::Result<Report> {
        match Format::of(&self.file)? {
            Format::Tflite if self.only.is_given() => {
                Err(wrong_usage("--only is for tensors, not for Edge TPU layers"))
            }
            Format::Tflite => layers(
                &edgetpu::read(&read_file(&self.file)?)
                    .map_err(|error| error.in_file(&self.file))?,
            ),
            format => {
                let [store] = self.only.select([self.reading.open(&self.file, host)?])?;
                tensors(format, &store, host)
            }
        }
    }
}

/// A name as JSON has it.
fn identifier(name: impl ToString) -> String {
    name.to_string().replace([' ', '-'], "_")
}

/// The block shape, and the share of blocks or values that are stored.
fn sparsity(entry: &Entry) -> (Option<String>, Option<f64>) {
    match (entry.block_sparse(), entry.sparse()) {
        (Ok(matrix), _) => (Some(matrix.block().to_string()), Some(matrix.density())),
        (_, Ok(tensor)) => {
            (None, Some(tensor.indices().len() as f64 / entry.shape().count().max(1) as f64))
        }
        _ => (None, None),
    }
}

/// How many columns a trellis-coded matrix has in 16 bits.
fn kept_columns(entry: &Entry) -> Option<usize> {
    entry.trellis().ok().map(|matrix| matrix.geometry().kept)
}

fn tensors(format: Format, store: &Store, host: &dyn Host) -> anyhow::Result<Report> {
    let row = |entry: &Entry| {
        let (block, density) = sparsity(entry);
        let source = entry.source_dtype();
        let details = [
            (source != entry.dtype()).then(|| format!("unpacks to {source}")),
            (entry.scale() != 1.0).then(|| format!("scale {:?}", entry.scale())),
            block.map(|block| format!("{block} blocks")),
            density.map(|density| format!("density {density:.4}")),
            kept_columns(entry)
                .filter(|&count| count > 0)
                .map(|count| counted(count, "kept column")),
            entry.bias().map(|_| "with bias".into()),
            entry.is_transposed().then(|| "transposed".into()),
        ];
        let details = details.into_iter().flatten().collect::<Vec<String>>().join(", ");
        [
            entry.name().into(),
            entry.dtype().to_string(),
            entry.shape().to_string(),
            size(entry.stored_bytes() as u64),
            details,
        ]
    };
    let tensor = |entry: &Entry| {
        let (block, density) = sparsity(entry);
        json!({
            "name": entry.name(),
            "codec": entry.dtype().to_string(),
            "source_dtype": entry.source_dtype().to_string(),
            "shape": entry.shape()[..],
            "bytes": entry.stored_bytes(),
            "scale": entry.scale(),
            "layout": identifier(entry.layout()),
            "block": block,
            "density": density,
            "kept_columns": kept_columns(entry),
            "transposed": entry.is_transposed(),
            "has_bias": entry.bias().is_some(),
        })
    };
    // Configs are only shown, so one that does not parse is no reason to fail.
    let gemma_config = ModelConfig::of(store).inspect_err(|error| host.note(&error.to_string()));
    let gemma_config = serde_json::to_value(gemma_config.ok().flatten())?;
    let config =
        store.file("config.json")?.map(|file| packmat_formats::json::parse("config.json", &file));
    let config: Value = config
        .transpose()
        .inspect_err(|error| host.note(&error.to_string()))
        .ok()
        .flatten()
        .unwrap_or_default();
    let settings = gemma_config.as_object().or(config.as_object()).into_iter().flatten();
    let keys = gguf_keys(store)?;
    let typed: HashSet<&String> = keys.iter().map(|(key, _)| key).collect();
    // In a GGUF file, that side file is only packmat's way to carry the keys.
    let files =
        store.files().filter(|&(name, _)| format != Format::Gguf || name != gguf::METADATA_FILE);
    let files: Vec<_> = files.map(|(name, len)| (name.to_owned(), len)).collect();
    let blobs: Vec<_> = store.blobs().map(|(key, len)| (key.to_string(), len)).collect();
    let sizes = |list: &[(String, usize)]| {
        list.iter().map(|(name, len)| [name.clone(), size(*len as u64)]).collect::<Vec<_>>()
    };
    let sizes_json = |list: &[(String, usize)]| {
        list.iter().map(|(name, len)| json!({ "name": name, "bytes": len })).collect::<Vec<_>>()
    };
    let bytes: u64 = store.entries().iter().map(|entry| entry.stored_bytes() as u64).sum();

    let text = sections([
        table(["tensor", "codec", "shape", "size", ""], store.entries().iter().map(row)),
        table(
            ["metadata", ""],
            store
                .metadata()
                .iter()
                .filter(|(key, _)| !typed.contains(key))
                .map(|(key, value)| [key.clone(), value.clone()]),
        ),
        table(
            ["key", "type", ""],
            keys.iter().map(|(key, value)| [key.clone(), gguf_type(value), shortened(value)]),
        ),
        table(
            ["weight file", "prefix"],
            store.weight_files().iter().map(|file| [file.path.clone(), file.prefix.clone()]),
        ),
        table(["side file", "size"], sizes(&files)),
        table(["blob", "size"], sizes(&blobs)),
        table(["config", ""], settings.map(|(key, value)| [key.clone(), brief(value)])),
        format!(
            "{format}: {}, {} values, {}\n",
            counted(store.entries().len(), "tensor"),
            store.value_count(),
            size(bytes)
        ),
    ]);
    let weight_file = |file: &WeightFile| json!({ "name": file.path, "prefix": file.prefix, "metadata": file.metadata });
    let typed = |(key, value): &(String, gguf::Value)| json!({ "key": key, "type": gguf_type(value), "value": value });
    let json = json!({
        "format": identifier(format),
        "values": store.value_count(),
        "tensor_bytes": bytes,
        "metadata": store.metadata(),
        "weight_files": store.weight_files().iter().map(weight_file).collect::<Vec<_>>(),
        "files": sizes_json(&files),
        "blobs": sizes_json(&blobs),
        "config": config,
        "gemma_config": gemma_config,
        "gguf_metadata": keys.iter().map(typed).collect::<Vec<_>>(),
    });
    Report::with_tensors(text, &json, store.entries().iter().map(tensor))
}

fn gguf_keys(store: &Store) -> anyhow::Result<Vec<(String, gguf::Value)>> {
    let metadata = gguf::Metadata::of(store)?.unwrap_or_default();
    Ok(metadata.keys().filter_map(|key| Some((key.to_owned(), metadata.get(key)?))).collect())
}

fn gguf_type(value: &gguf::Value) -> String {
    match value {
        gguf::Value::Array(array) => format!("[{}]", array.item_type_name()),
        _ => value.type_name().into(),
    }
}

/// A chat template would fill the screen.
fn shortened(value: &gguf::Value) -> String {
    const SHOWN: usize = 160;
    let text = value.to_string();
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}… ({} bytes in all)", &text[..end], text.len()),
        None => text,
    }
}

/// A list of equal things, such as a model's layers, is shown once.
fn brief(value: &Value) -> String {
    match value.as_array() {
        Some(items) if items.len() > 1 && items.iter().all(|item| *item == items[0]) => {
            format!("{} times {}", items.len(), items[0])
        }
        _ => value.to_string(),
    }
}

fn layers(operators: &[edgetpu::Operator]) -> anyhow::Result<Report> {
    let mut rows = Vec::new();
    for (op, operator) in operators.iter().enumerate() {
        for (direction, layers) in [("input", &operator.inputs), ("output", &operator.outputs)] {
            rows.extend(layers.iter().enumerate().map(|(index, layer)| {
                let quantization = layer.quantization();
                let layout = layer.layout();
                [
                    op.to_string(),
                    format!("{direction} {index}"),
                    layer.name().into(),
                    layer.data_type().dtype().to_string(),
                    layer.shape().to_string(),
                    layout.padded_bytes().to_string(),
                    quantization.zero_point.to_string(),
                    quantization.scale.to_string(),
                ]
            }));
        }
    }
    let layer = |layer: &Layer| {
        json!({
            "name": layer.name(),
            "dtype": layer.data_type().dtype().to_string(),
            "shape": layer.shape()[..],
            "padded_bytes": layer.layout().padded_bytes(),
            "dense_bytes": layer.layout().dense_bytes(),
            "zero_point": layer.quantization().zero_point,
            "scale": layer.quantization().scale,
        })
    };
    let list = |layers: &[Layer]| layers.iter().map(layer).collect::<Vec<_>>();
    let operators: Vec<_> = operators
        .iter()
        .map(|op| json!({ "inputs": list(&op.inputs), "outputs": list(&op.outputs) }))
        .collect();
    let heading = ["op", "layer", "name", "type", "shape", "padded bytes", "zero point", "scale"];
    Report::new(
        table(heading, rows),
        &json!({ "format": identifier(Format::Tflite), "operators": operators }),
    )
}
