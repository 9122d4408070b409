//! The inputs and outputs of an Edge TPU model.

use packmat_formats::Format;
use packmat_formats::edgetpu::{Layer, Operator};
use serde_json::{Value, json};

use super::identifier;
use crate::report::{Report, table};

pub(super) fn describe(operators: &[Operator]) -> anyhow::Result<Report> {
    let mut rows = Vec::new();
    for (op, operator) in operators.iter().enumerate() {
        for (direction, layers) in [("input", &operator.inputs), ("output", &operator.outputs)] {
            for (index, layer) in layers.iter().enumerate() {
                rows.push([
                    op.to_string(),
                    format!("{direction} {index}"),
                    layer.name().into(),
                    layer.data_type().dtype().to_string(),
                    layer.shape().to_string(),
                    layer.layout().padded_bytes().to_string(),
                    layer.quantization().zero_point.to_string(),
                    layer.quantization().scale.to_string(),
                ]);
            }
        }
    }
    let heading = ["op", "layer", "name", "type", "shape", "padded bytes", "zero point", "scale"];
    let json = json!({
        "format": identifier(Format::Tflite),
        "operators": operators.iter().map(operator_json).collect::<Value>(),
    });
    Report::new(table(heading, rows), &json)
}

fn operator_json(operator: &Operator) -> Value {
    let list = |layers: &[Layer]| layers.iter().map(layer_json).collect::<Value>();
    json!({ "inputs": list(&operator.inputs), "outputs": list(&operator.outputs) })
}

fn layer_json(layer: &Layer) -> Value {
    json!({
        "name": layer.name(),
        "dtype": layer.data_type().dtype().to_string(),
        "shape": layer.shape()[..],
        "padded_bytes": layer.layout().padded_bytes(),
        "dense_bytes": layer.layout().dense_bytes(),
        "zero_point": layer.quantization().zero_point,
        "scale": layer.quantization().scale,
    })
}
