//! What the name of a file in a model's folder says about it.

/// The base names that loaders look for, the most usual first.
pub(super) const USUAL_BASES: [&str; 3] = ["model", "diffusion_pytorch_model", "adapter_model"];

/// Models in the formats of other programs.
const EXPORTS: [&str; 13] = [
    "engine",
    "gguf",
    "h5",
    "keras",
    "mlmodel",
    "msgpack",
    "nemo",
    "onnx",
    "onnx_data",
    "ot",
    "pb",
    "sbs",
    "tflite",
];
/// These may hold anything, a tokenizer too.
const PICKLES: [&str; 5] = ["bin", "ckpt", "npz", "pt", "pth"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    /// `model.safetensors`
    Whole,
    /// `model.safetensors.index.json`
    Index,
    /// `model-00001-of-00002.safetensors`
    Shard,
}

/// The name of a safetensors file or of an index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WeightName {
    pub(super) base: String,
    /// Such as `fp16` in `model.fp16.safetensors`.
    pub(super) variant: Option<String>,
    pub(super) form: Form,
}

impl WeightName {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (stem, ending) = name.rsplit_once(".safetensors")?;
        let (stem, form) = match ending.split('.').collect::<Vec<_>>()[..] {
            [""] => without_shard_number(stem)
                .map_or((stem.into(), Form::Whole), |stem| (stem, Form::Shard)),
            ["", "index", "json"] => (stem.into(), Form::Index),
            ["", "index", variant, "json"] | ["", variant, "index", "json"] => {
                (format!("{stem}.{variant}"), Form::Index)
            }
            _ => return None,
        };
        // What follows the dot of a version, as in `base_1.0`, is no variant.
        let is_variant = |word: &str| {
            word.starts_with(char::is_alphabetic)
                && word.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        let (base, variant) = match stem.rsplit_once('.') {
            Some((base, variant)) if is_variant(variant) || USUAL_BASES.contains(&base) => {
                (base, Some(variant.into()))
            }
            _ => (stem.as_str(), None),
        };
        Some(Self { base: base.into(), variant, form })
    }

    fn dotted_variant(&self) -> String {
        self.variant.as_ref().map(|variant| format!(".{variant}")).unwrap_or_default()
    }

    /// The name of these weights in one file.
    pub(super) fn whole(&self) -> String {
        format!("{}{}.safetensors", self.base, self.dotted_variant())
    }

    pub(super) fn index(&self) -> String {
        format!("{}.safetensors.index{}.json", self.base, self.dotted_variant())
    }

    /// `number` counts from 1.
    pub(super) fn shard(&self, number: usize, count: usize) -> String {
        format!("{}{}-{number:05}-of-{count:05}.safetensors", self.base, self.dotted_variant())
    }
}

fn without_shard_number(stem: &str) -> Option<String> {
    let is_digit = |c: char| c.is_ascii_digit();
    let (before, after) = stem.rsplit_once("-of-")?;
    let start =
        before.strip_suffix(is_digit)?.trim_end_matches(is_digit).trim_end_matches(['-', '_']);
    Some(format!("{start}{}", after.strip_prefix(is_digit)?.trim_start_matches(is_digit)))
}

/// What a file is that is no safetensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OtherFile {
    SideFile,
    /// The model once more.
    AnotherCopy,
    /// Pickled weights, which are what the loader of their folder needs.
    OnlyCopy,
}

impl OtherFile {
    /// `bases` are those of the safetensors beside the file.
    pub(super) fn of(name: &str, bases: &[&str]) -> Self {
        let has_extension =
            |extensions: &[&str]| name.split('.').skip(1).any(|part| extensions.contains(&part));
        let stem = name.split('.').next().unwrap_or(name);
        let is_adapter = |base: &str| base.starts_with("adapter");
        let has_base =
            |base: &&str| name.strip_prefix(base).is_some_and(|rest| rest.starts_with('.'));
        match () {
            // Settings, such as `voice.onnx.json`.
            () if name.ends_with(".json") && !has_extension(&["index"]) => Self::SideFile,
            () if has_extension(&EXPORTS) || stem.starts_with("openvino_") => Self::AnotherCopy,
            () if !has_extension(&PICKLES) => Self::SideFile,
            () if stem.contains("model")
                && bases.iter().all(|base| is_adapter(base) != is_adapter(stem)) =>
            {
                Self::OnlyCopy
            }
            () if ["model", "weight", "consolidated"].iter().any(|word| stem.contains(word)) => {
                Self::AnotherCopy
            }
            () if bases.iter().any(has_base) => Self::AnotherCopy,
            () => Self::SideFile,
        }
    }
}

/// Whether a folder is named like those that a trainer leaves beside the finished model.
pub(super) fn is_training_checkpoint(name: &str) -> bool {
    name.strip_prefix("checkpoint-").is_some_and(|step| step.parse::<u64>().is_ok())
}

/// Whether a file of this name is visible and stays inside its folder, on any system.
pub(super) fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', ':', '\0'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_that_libraries_write_are_understood() {
        for (name, whole, form) in [
            ("model.safetensors", "model.safetensors", Form::Whole),
            ("model-00001-of-00002.safetensors", "model.safetensors", Form::Shard),
            ("model.fp16-00001-of-00002.safetensors", "model.fp16.safetensors", Form::Shard),
            ("model-00001-of-00002.fp16.safetensors", "model.fp16.safetensors", Form::Shard),
            ("model.safetensors.index.json", "model.safetensors", Form::Index),
            ("model.safetensors.index.fp16.json", "model.fp16.safetensors", Form::Index),
            ("model.safetensors.fp16.index.json", "model.fp16.safetensors", Form::Index),
            ("best-of-breed.safetensors", "best-of-breed.safetensors", Form::Whole),
        ] {
            let parsed = WeightName::parse(name).unwrap();
            assert_eq!((parsed.whole().as_str(), parsed.form), (whole, form), "{name}");
        }
        assert_eq!(WeightName::parse("base_1.0.safetensors").unwrap().variant, None);
        assert_eq!(WeightName::parse("model.safetensors.sha256"), None);
    }

    #[test]
    fn a_pickle_is_another_copy_only_beside_the_same_weights() {
        for (name, bases, kind) in [
            ("pytorch_model.bin", &["model"][..], OtherFile::AnotherCopy),
            ("pytorch_model.bin", &["adapter_model"], OtherFile::OnlyCopy),
            ("adapter_model.bin", &["adapter_model"], OtherFile::AnotherCopy),
            ("pytorch_model-00001-of-00002.bin", &[], OtherFile::OnlyCopy),
            ("pytorch_model.bin.index.json", &[], OtherFile::OnlyCopy),
            ("consolidated.00.pth", &[], OtherFile::AnotherCopy),
            ("net.ckpt", &["net"], OtherFile::AnotherCopy),
            ("voice.onnx", &["model"], OtherFile::AnotherCopy),
            ("voice.onnx.json", &["model"], OtherFile::SideFile),
            ("sparse_linear.pt", &["model"], OtherFile::SideFile),
        ] {
            assert_eq!(OtherFile::of(name, bases), kind, "{name} beside {bases:?}");
        }
    }
}
