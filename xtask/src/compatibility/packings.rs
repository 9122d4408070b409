//! Packing a small model with one release, and unpacking it with another.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Release;
use crate::shell::Run;

/// The folder of the model that is packed.
const MODEL: &str = "model";
/// Rows that end inside a group, and a name that is too long for a key.
const TENSORS: [(&str, &[usize]); 4] = [
    ("model.embed_tokens.weight", &[40, 96]),
    ("up", &[37, 300]),
    ("experts", &[2, 8, 128]),
    ("norm", &[96]),
];
pub(super) const OF_0_1: [&str; 10] = [
    "--codec f32",
    "--codec f16",
    "--codec bf16",
    "--codec i8",
    "--codec sfp",
    "--codec nuq",
    "--codec keep",
    "--prune up=0.5 --tensor up=f32",
    "--prune up=0.5 --tensor up=bf16",
    "--prune up=0.25 --tensor up=fixed16:2",
];
pub(super) const OF_0_2: [&str; 5] = [
    "--tensor up=tcq2 --tensor experts=tcq3",
    "--tensor up=tcq4 --tensor experts=tcq5",
    "--codec q8_0",
    "--codec iq4_nl",
    "--transpose up",
];

pub(super) fn check(
    earlier: &Release,
    present: &Release,
    packings: &[&str],
    folder: &Path,
) -> Result<()> {
    write_model(&folder.join(MODEL))?;
    for packing in packings {
        let run = |release: &Release, line: &str| release.command(line, folder).read_json();
        run(earlier, &format!("packmat pack {MODEL} -o packed.sbs {packing} --json"))?;
        run(present, "packmat verify packed.sbs --json")?;
        run(earlier, "packmat unpack packed.sbs -o then/ --json")?;
        run(present, "packmat unpack packed.sbs -o now/ --json")?;
        // The earlier release judges, so that no fault of the present one can hide itself.
        let difference = run(earlier, "packmat diff then now --json")?;
        let compared = difference["tensors"].as_array().map_or(0, Vec::len);
        ensure!(
            difference["equal"] == true && compared == TENSORS.len(),
            "a file of `{packing}` opens with other values: {difference:#}"
        );
        let config = |model: &str| fs::read(folder.join(model).join("config.json"));
        ensure!(config("now")? == config(MODEL)?, "a file of `{packing}` lost its config");
    }
    Ok(())
}

fn write_model(folder: &Path) -> Result<()> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut bytes = Vec::new();
    for (name, shape) in TENSORS {
        let start = bytes.len();
        let value = |index: usize| 3.0 * (index as f32 + 0.5).sin() * (index as f32 / 70.0).cos();
        bytes.extend((0..shape.iter().product()).map(value).flat_map(f32::to_le_bytes));
        header[name] =
            json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, bytes.len()] });
    }
    let header = Value::to_string(&header);
    let len = (header.len() as u64).to_le_bytes();
    fs::create_dir_all(folder)?;
    fs::write(folder.join("model.safetensors"), [&len, header.as_bytes(), &bytes].concat())?;
    Ok(fs::write(folder.join("config.json"), r#"{"model_type": "small"}"#)?)
}
