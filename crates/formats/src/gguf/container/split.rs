//! Models that are split into files named `PREFIX-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use packmat_tensor::Store;

use super::read::Contents;
use super::{Metadata, SPLIT_PREFIX, Value};
use crate::{Error, OpenOptions};

/// What a part says about itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SplitPart {
    /// From 0.
    pub(super) index: u16,
    pub(super) count: u16,
    /// In all parts together.
    tensors: i32,
}

impl SplitPart {
    /// A whole model is no part.
    pub(super) fn of(metadata: &Metadata) -> Result<Option<Self>, Error> {
        let [index, count, tensors] = ["no", "count", "tensors.count"]
            .map(|key| metadata.get(&format!("{SPLIT_PREFIX}{key}")));
        match (index, count, tensors) {
            (_, None | Some(Value::U16(0 | 1)), _) => Ok(None),
            (Some(Value::U16(index)), Some(Value::U16(count)), Some(Value::I32(tensors)))
                if index < count =>
            {
                Ok(Some(Self { index, count, tensors }))
            }
            _ => {
                Err(Error::invalid("its split.no, split.count and split.tensors.count do not fit"))
            }
        }
    }

    fn ending(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.index + 1, self.count)
    }

    /// Where part `index` lies, if this one lies at `path`.
    fn sibling(self, path: &Path, index: u16) -> Result<PathBuf, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let prefix = name.strip_suffix(&self.ending()).ok_or_else(|| {
            Error::invalid(format!(
                "it is part {} of {}, and the others can be found only if its name ends in {}",
                self.index + 1,
                self.count,
                self.ending()
            ))
        })?;
        Ok(path.with_file_name(format!("{prefix}{}", Self { index, ..self }.ending())))
    }
}

/// Opens a whole model, given its file or any of its parts.
pub(crate) fn open(path: &Path, options: &OpenOptions) -> Result<Store, Error> {
    let mut given = Contents::of(&options.load(path)?)?;
    let Some(part) = SplitPart::of(&given.metadata)? else { return given.into_store() };
    let mut whole = Contents { metadata: Metadata::default(), entries: Vec::new() };
    for index in 0..part.count {
        let path = part.sibling(path, index)?;
        let mut other;
        let contents = if index == part.index {
            &mut given
        } else {
            other = open_part(&path, SplitPart { index, ..part }, options)
                .map_err(|error| error.in_file(&path))?;
            &mut other
        };
        if index == 0 {
            whole.metadata = contents.metadata.without(|key| key.starts_with(SPLIT_PREFIX));
        }
        whole.entries.append(&mut contents.entries);
    }
    if usize::try_from(part.tensors) != Ok(whole.entries.len()) {
        let found = whole.entries.len();
        let message = format!("its parts hold {found} tensors, but should hold {}", part.tensors);
        return Err(Error::invalid(message));
    }
    let mut store = whole.into_store()?;
    store.add_sources((0..part.count).flat_map(|index| part.sibling(path, index)));
    Ok(store)
}

fn open_part(path: &Path, expected: SplitPart, options: &OpenOptions) -> Result<Contents, Error> {
    let place = format!("part {} of {}", expected.index + 1, expected.count);
    if !path.exists() {
        return Err(Error::invalid(format!(
            "{place} is missing; download it into the same folder"
        )));
    }
    let contents = Contents::of(&options.load(path)?)?;
    if SplitPart::of(&contents.metadata)? != Some(expected) {
        return Err(Error::invalid(format!("it is not {place} of the same model")));
    }
    Ok(contents)
}
