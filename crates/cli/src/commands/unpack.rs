use std::path::PathBuf;

use packmat_formats::{fcp, gemma, npy, safetensors};
use packmat_tensor::DType;
use serde_json::json;

use crate::output::write_file;
use crate::progress::{Bar, catch_interrupts};
use crate::report::{Report, note, visible};
use crate::source::Reading;

/// Decode a file, with the original names, shapes and types
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  packmat unpack model.sbs -o restored/\n  packmat unpack model.sbs -o model.safetensors --dtype f32"
)]
pub(crate) struct Unpack {
    /// An .sbs file, or anything else that pack reads
    file: PathBuf,
    /// A folder, ending in /, which also gets the config and tokenizer; an .fcv1 checkpoint; an .npy
    /// for a single tensor; or else a safetensors file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The type of all float tensors narrower than f64 [default: each one's original type]
    #[arg(long)]
    dtype: Option<Float>,
    /// Turn a gemma.cpp model back into Hugging Face's names and layout
    #[arg(long)]
    hf: bool,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

impl Unpack {
    pub(crate) fn run(self) -> anyhow::Result<Report> {
        let mut store = self.reading.open(&self.file)?;
        if self.hf {
            store = gemma::to_hugging_face(&store)?;
        } else if matches!(gemma::ModelConfig::of(&store), Ok(Some(_))) {
            note("the tensors keep gemma.cpp's names and layout; add --hf for Hugging Face's");
        }
        let (output, extension) =
            (&self.output, self.output.extension().and_then(|extension| extension.to_str()));
        let dtype = match self.dtype {
            Some(Float::F16) => Some(DType::F16),
            Some(Float::Bf16) => Some(DType::Bf16),
            Some(Float::F32) => Some(DType::F32),
            // Checkpoints have no 16-bit types, and going through one would round for nothing.
            None => (extension == Some("fcv1")).then_some(DType::F32),
        };
        let store = store.unpacked(dtype)?;
        let bar = Bar::new(store.value_count())?;
        let is_folder =
            output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator);
        match (extension, store.entries()) {
            _ if is_folder => {
                catch_interrupts()?;
                safetensors::write_folder(&store, output, &bar)?;
            }
            (Some("sbs"), _) => crate::wrong_usage("unpack does not write .sbs files; use pack"),
            (Some(other @ ("npz" | "gguf" | "pt" | "pth" | "onnx" | "h5" | "tflite")), _) => {
                crate::wrong_usage(format!(
                    "unpack does not write .{other} files; use .safetensors"
                ))
            }
            (Some("fcv1"), _) => {
                write_file(output, |file| fcp::write_checkpoint(&store, file, &bar))?
            }
            (Some("npy"), [only]) => write_file(output, |file| npy::write(only, file, &bar))?,
            (Some("npy"), all) => {
                anyhow::bail!("an .npy file holds one tensor, and there are {}", all.len())
            }
            _ => write_file(output, |file| safetensors::write(&store, file, &bar))?,
        }
        drop(bar);
        let files: Vec<&str> = store.files().map(|(name, _)| name).collect();
        if !is_folder && !files.is_empty() {
            note(&format!("to restore {} too, unpack into a folder: -o DIR/", files.join(", ")));
        }
        if is_folder && let Ok(restored) = packmat_formats::open(output, &Default::default()) {
            for (name, _) in restored.files().filter(|(name, _)| !files.contains(name)) {
                note(&format!("{name} was in the folder already, and may belong to another model"));
            }
        }
        let (name, tensors) = (output.to_string_lossy(), store.entries().len());
        let json = json!({ "output": name, "tensor_count": tensors, "side_files": if is_folder { files } else { Vec::new() } });
        Ok(Report { text: format!("{}: {tensors} tensors\n", visible(&name)), json })
    }
}
