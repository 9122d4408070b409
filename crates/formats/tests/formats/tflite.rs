//! Builds compiled models around layers that are described in JSON.

use serde_json::Value;

enum Node {
    Scalar(Vec<u8>),
    Vector(usize, Vec<u8>),
    Nodes(Vec<Node>),
    Table(Vec<(usize, Node)>),
}
use Node::{Nodes, Scalar, Table, Vector};

impl Node {
    /// Children follow their parent, and nothing is aligned.
    fn write(&self, out: &mut Vec<u8>) -> usize {
        let mut at = out.len();
        let mut pointers = Vec::new();
        match self {
            Scalar(bytes) => out.extend(bytes),
            Vector(count, bytes) => {
                out.extend([&(*count as u32).to_le_bytes()[..], bytes].concat())
            }
            Nodes(nodes) => {
                out.extend((nodes.len() as u32).to_le_bytes());
                pointers.extend(nodes.iter().enumerate().map(|(i, node)| (at + 4 + 4 * i, node)));
                out.resize(at + 4 + 4 * nodes.len(), 0);
            }
            Table(fields) => {
                let mut vtable = [0u16; 18];
                (vtable[0], at) = (36, at + 36);
                fields
                    .iter()
                    .enumerate()
                    .for_each(|(i, (slot, _))| vtable[2 + slot] = 4 + 4 * i as u16);
                out.extend(
                    vtable.iter().flat_map(|word| word.to_le_bytes()).chain(36i32.to_le_bytes()),
                );
                for (_, node) in fields {
                    if let Scalar(bytes) = node {
                        out.extend(bytes);
                    } else {
                        pointers.push((out.len(), node));
                        out.extend([0; 4]);
                    }
                }
            }
        }
        for (pointer, node) in pointers {
            let distance = (node.write(out) - pointer) as u32;
            out[pointer..pointer + 4].copy_from_slice(&distance.to_le_bytes());
        }
        at
    }

    fn buffer(self, identifier: &[u8; 4]) -> Vec<u8> {
        let mut out = [&[0; 4], &identifier[..], &[0]].concat();
        let root = self.write(&mut out) as u32;
        out[..4].copy_from_slice(&root.to_le_bytes());
        out
    }
}

fn bytes(bytes: &[u8]) -> Node {
    Vector(bytes.len(), bytes.to_vec())
}

fn words(value: &Value) -> Vec<u8> {
    match value {
        Value::Array(items) => items.iter().flat_map(words).collect(),
        number => (number.as_i64().unwrap() as i32).to_le_bytes().to_vec(),
    }
}

fn vector(value: &Value) -> Node {
    Vector(value.as_array().unwrap().len(), words(value))
}

fn layer(layer: &Value) -> Node {
    let int = |name: &str| Scalar(words(&layer[name]));
    let shape = |bounds: &Value| Table(vec![(0, vector(bounds))]);
    let mut output = Vec::new();
    if let Some(maps) = layer["tile_maps"].as_object() {
        let names = ["y_tile", "x_tile", "tile_offset", "x_offset", "y_local", "row_size"];
        output
            .push((0, Table(names.iter().map(|&name| vector(&maps[name])).enumerate().collect())));
    }
    if let Some(slices) = layer["slices"].as_array() {
        let layouts = slices
            .iter()
            .map(|slice| Table(vec![(0, shape(&slice["shape"])), (1, vector(&slice["stride"]))]));
        let offsets = slices.iter().map(|slice| slice["offset"].clone()).collect();
        output.push((2, Table(vec![(0, Nodes(layouts.collect())), (1, vector(&offsets))])));
    }
    let factor = (layer["dequantization_factor"].as_f64().unwrap() as f32).to_le_bytes().to_vec();
    let mut fields = vec![
        (0, bytes(layer["name"].as_str().unwrap().as_bytes())),
        (5, Table(vec![(0, int("zero_point")), (1, Scalar(factor))])),
        (7, Scalar(words(&1.into()))),
        (8, Table(output)),
    ];
    let numbers = [
        (1, "size_bytes"),
        (2, "y_dim"),
        (3, "x_dim"),
        (4, "z_dim"),
        (6, "data_type"),
        (9, "executions"),
    ];
    fields.extend(numbers.map(|(slot, name)| (slot, int(name))));
    fields.extend(layer["shape"].is_array().then(|| (11, shape(&layer["shape"]))));
    Table(fields)
}

/// A FlexBuffer map with `package` under the key "4".
fn options(package: &[u8]) -> Vec<u8> {
    let len = package.len() as u32;
    let mut out = [&len.to_le_bytes()[..], package, b"4\0"].concat();
    // The keys, the offset and width of those, their count, and the value.
    out.extend([2, 4, 4, 1, len + 18].into_iter().flat_map(u32::to_le_bytes));
    out.extend([5 << 2 | 2, 5, 9 << 2 | 2, 1]);
    out
}

/// A model with an operator for each layer, which is both its input and its output. Each has
/// executables of these `kinds`, and the one of kind 1 has no layers.
pub(crate) fn model(layers: &[&Value], kinds: &[i32]) -> Vec<u8> {
    let operator = |spec: &&Value| {
        let executable = |&kind: &i32| {
            let layers = || Nodes(if kind == 1 { vec![] } else { vec![layer(spec)] });
            bytes(
                &Table(vec![(8, layers()), (9, layers()), (13, Scalar(words(&kind.into())))])
                    .buffer(&[0; 4]),
            )
        };
        let executables =
            Table(vec![(0, Nodes(kinds.iter().map(executable).collect()))]).buffer(&[0; 4]);
        let package = Table(vec![(1, bytes(&executables))]).buffer(b"DWN1");
        Table(vec![(0, Scalar(words(&1.into()))), (5, bytes(&options(&package)))])
    };
    let codes = Nodes(vec![Table(vec![]), Table(vec![(1, bytes(b"edgetpu-custom-op"))])]);
    let operators = Nodes([Table(vec![])].into_iter().chain(layers.iter().map(operator)).collect());
    Table(vec![(1, codes), (2, Nodes(vec![Table(vec![(3, operators)])]))]).buffer(b"TFL3")
}

/// A signed layer in two padded tiles, and one of two executions in two slices.
pub(crate) fn sample_layers() -> [Value; 2] {
    let tiled = serde_json::json!({
        "name": "tiled", "size_bytes": 16, "y_dim": 2, "x_dim": 2, "z_dim": 3, "data_type": 8, "executions": 1,
        "zero_point": 130, "dequantization_factor": 0.5,
        "tile_maps": { "y_tile": [0, 0], "x_tile": [0, 1], "tile_offset": [0, 8], "x_offset": [0, 0], "y_local": [0, 1], "row_size": [4, 4] },
    });
    let sliced = serde_json::json!({
        "name": "sliced", "size_bytes": 16, "y_dim": 1, "x_dim": 2, "z_dim": 3, "data_type": 9, "executions": 2,
        "zero_point": 0, "dequantization_factor": 1.0, "shape": [[0, 1], [0, 2]],
        "slices": [{ "offset": 8, "shape": [[0, 0], [0, 2]], "stride": [4, 1] }, { "offset": 0, "shape": [[1, 1], [0, 2]], "stride": [4, 1] }],
    });
    [tiled, sliced]
}
