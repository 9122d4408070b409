//! Compressing a whole model: which tensor gets which codec.

use std::fmt;
use std::io::{self, Write};
use std::str::FromStr;

use wildmatch::WildMatch;

use crate::diff::distortion;
use crate::file::Encoder;
use crate::{
    Block, BlockSparse, Calibration, Codec, DType, Density, Distortion, Entry, Error, Fixed,
    Layout, Progress, Store, StoreWriter,
};

/// What to store a tensor as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// `keep`: its present bytes.
    Keep,
    /// A codec, by its name. Block-sparse matrices take `f32` and `bf16`.
    Codec(Codec),
    /// `fixed16:E`, for block-sparse matrices.
    Fixed16(Fixed<i16>),
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        Self::Codec(codec)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = "f32, f16, bf16, i8, sfp, nuq, keep, and fixed16:E with E from 0 to 15";
        let parsed = match text.strip_prefix("fixed16:") {
            Some(bits) => {
                bits.parse().ok().and_then(|bits| Fixed::new(bits).ok()).map(Self::Fixed16)
            }
            None if text == "keep" => Some(Self::Keep),
            None => text.parse().ok().map(Self::Codec),
        };
        parsed.ok_or_else(|| {
            Error::invalid(format!("unknown codec {text:?}; the codecs are {known}"))
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().map_or_else(|| "keep".into(), |dtype| dtype.to_string()).fmt(f)
    }
}

impl Encoding {
    fn dtype(self) -> Option<DType> {
        match self {
            Self::Keep => None,
            Self::Codec(codec) => Some(codec.into()),
            Self::Fixed16(format) => Some(DType::Fixed16(format)),
        }
    }
}

/// The choices of [`pack`]. In a glob, `*` stands for any text and `?` for one character.
#[derive(Clone, Debug, Default)]
pub struct PackOptions {
    codec: Option<Encoding>,
    overrides: Vec<(WildMatch, Encoding)>,
    pruning: Vec<(WildMatch, Density)>,
    calibration: Option<Calibration>,
}

impl PackOptions {
    /// The encoding of float tensors with two or more dimensions; all others are kept. Under
    /// `nuq`, embedding and output matrices get `i8`.
    ///
    /// Without this, plain float matrices get `i8`, and compressed or sparse ones are kept.
    #[must_use]
    pub fn codec(self, encoding: impl Into<Encoding>) -> Self {
        Self { codec: Some(encoding.into()), ..self }
    }

    /// The encoding of the float tensors whose names match, whatever else applies. The last match wins.
    #[must_use]
    pub fn tensor(mut self, glob: &str, encoding: impl Into<Encoding>) -> Self {
        self.overrides.push((WildMatch::new(glob), encoding.into()));
        self
    }

    /// Makes the float matrices whose names match block-sparse, keeping their largest 4×4 blocks.
    #[must_use]
    pub fn prune(mut self, glob: &str, density: Density) -> Self {
        self.pruning.push((WildMatch::new(glob), density));
        self
    }

    /// Statistics for the matrices that become `nuq`. The output is an ordinary stream.
    #[must_use]
    pub fn calibration(self, calibration: Calibration) -> Self {
        Self { calibration: Some(calibration), ..self }
    }

    /// For a conversion that renames tensors: `name` takes the statistics of `described_as`.
    #[must_use]
    pub fn calibrated_as(mut self, name: &str, described_as: &str) -> Self {
        self.calibration.iter_mut().for_each(|calibration| calibration.alias(name, described_as));
        self
    }

    /// Whether these options name an encoding for `entry`, so that it does not get the default.
    pub fn chooses_for(&self, entry: &Entry) -> bool {
        self.codec.is_some() && is_weight_matrix(entry)
            || last_match(&self.overrides, entry).is_some()
    }

    /// Whether these options make `entry` block-sparse.
    pub fn prunes(&self, entry: &Entry) -> bool {
        self.density_for(entry).is_some()
    }

    /// The type that [`pack`] stores `entry` as.
    pub fn dtype_for(&self, entry: &Entry) -> Result<DType, Error> {
        let in_blocks = entry.layout() == Layout::BlockSparse || self.density_for(entry).is_some();
        let suits = |dtype: &DType| {
            if in_blocks { BlockSparse::holds(*dtype) } else { dtype.codec().is_some() }
        };
        let present = if in_blocks && !suits(&entry.dtype) { DType::F32 } else { entry.dtype };
        if let Some(encoding) = last_match(&self.overrides, entry).filter(|_| entry.is_real()) {
            return match encoding.dtype() {
                Some(dtype) if !suits(&dtype) => Err(entry.locate(unsuitable(encoding))),
                dtype => Ok(dtype.unwrap_or(present)),
            };
        }
        Ok(match self.codec {
            _ if !is_weight_matrix(entry) => present,
            Some(Encoding::Codec(Codec::Nuq)) if !in_blocks && is_embedding(&entry.name) => {
                DType::I8
            }
            Some(encoding) => encoding.dtype().filter(suits).unwrap_or(present),
            None if in_blocks || present.is_compressed() => present,
            None => DType::I8,
        })
    }

    fn density_for(&self, entry: &Entry) -> Option<Density> {
        last_match(&self.pruning, entry).filter(|_| is_weight_matrix(entry))
    }

    /// The `nuq` tensors that the calibration lacks. It is an error if it describes none.
    fn uncalibrated(&self, store: &Store, dtypes: &[DType]) -> Result<Vec<String>, Error> {
        let Some(calibration) = &self.calibration else { return Ok(Vec::new()) };
        let encoded = store
            .entries()
            .iter()
            .zip(dtypes)
            .filter(|&(entry, &dtype)| dtype == DType::Nuq && entry.dtype != dtype);
        let (known, unknown): (Vec<_>, Vec<_>) = encoded
            .map(|(entry, _)| entry.name.clone())
            .partition(|name| calibration.find(name).is_some());
        if known.is_empty() {
            return Err(Error::invalid(
                "the calibration describes no tensor that is being encoded as nuq",
            ));
        }
        Ok(unknown)
    }

    /// Refuses choices that would silently do nothing.
    fn check(&self, store: &Store, dtypes: &[DType]) -> Result<(), Error> {
        let unmatched = |glob: &WildMatch, what: &str, eligible: fn(&Entry) -> bool| {
            let matched =
                store.entries().iter().any(|entry| eligible(entry) && glob.matches(&entry.name));
            if matched {
                Ok(())
            } else {
                Err(store.locate(Error::invalid(format!("no {what} matches \"{glob}\""))))
            }
        };
        self.overrides.iter().try_for_each(|(glob, _)| unmatched(glob, "tensor", |_| true))?;
        self.pruning
            .iter()
            .try_for_each(|(glob, _)| unmatched(glob, "float matrix", is_weight_matrix))?;

        let Some((encoding, wanted)) =
            self.codec.and_then(|encoding| Some((encoding, encoding.dtype()?)))
        else {
            return Ok(());
        };
        let governed = |(entry, _): &(&Entry, _)| {
            is_weight_matrix(entry) && last_match(&self.overrides, entry).is_none()
        };
        let mut outcomes = store.entries().iter().zip(dtypes).filter(governed).peekable();
        let any = outcomes.peek().is_some();
        if any
            && !outcomes
                .any(|(_, &dtype)| dtype == wanted || (wanted, dtype) == (DType::Nuq, DType::I8))
        {
            return Err(store.locate(unsuitable(encoding)));
        }
        Ok(())
    }
}

fn last_match<T: Copy>(rules: &[(WildMatch, T)], entry: &Entry) -> Option<T> {
    rules.iter().rev().find(|(glob, _)| glob.matches(&entry.name)).map(|rule| rule.1)
}

fn unsuitable(encoding: Encoding) -> Error {
    Error::unsupported(match encoding {
        Encoding::Fixed16(_) => format!("{encoding} is only for block-sparse layers"),
        _ => format!("block-sparse layers take f32, bf16 or fixed16:E, not {encoding}"),
    })
}

fn is_weight_matrix(entry: &Entry) -> bool {
    entry.shape.len() >= 2
        && entry.is_real()
        && entry.dtype != DType::F64
        && entry.layout() != Layout::Sparse
}

/// By the names that common architectures use.
fn is_embedding(name: &str) -> bool {
    let part =
        |part: &str| part.contains("embed") || ["wte", "wpe", "lm_head", "shared"].contains(&part);
    name == "output.weight" || name.split('.').any(part)
}

/// What [`pack`] did with one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The tensor as it was.
    pub source: Entry,
    /// Its type now.
    pub dtype: DType,
    /// Its size now.
    pub bytes: usize,
    /// What was lost, unless its bytes were copied.
    pub distortion: Option<Distortion>,
}

/// What [`pack`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PackReport {
    /// The tensors, in order.
    pub tensors: Vec<Packed>,
    /// The size of the whole file.
    pub file_bytes: u64,
    /// The tensors that became `nuq` without statistics, although a calibration was given.
    pub uncalibrated: Vec<String>,
}

/// Writes `store` to `out` as an `.sbs` file, in pieces and in the caller's rayon pool. The bytes
/// are the same on every CPU and thread count. For a file, pass an [`AtomicFile`](crate::AtomicFile).
pub fn pack(
    store: &Store,
    out: impl Write,
    options: &PackOptions,
    progress: &dyn Progress,
) -> Result<PackReport, Error> {
    let dtypes = store
        .entries()
        .iter()
        .map(|entry| options.dtype_for(entry))
        .collect::<Result<Vec<_>, _>>()?;
    options.check(store, &dtypes)?;
    let uncalibrated = options.uncalibrated(store, &dtypes)?;
    let mut writer = StoreWriter::new(Counting { out, bytes: 0 }, progress)?;
    let mut tensors = Vec::new();
    for (entry, dtype) in store.entries().iter().zip(dtypes) {
        let (bytes, distortion) =
            if let Some(sparse) = in_new_blocks(entry, dtype, options.density_for(entry))? {
                writer.add(&sparse)?;
                (sparse.stored_bytes(), Some(distortion(entry, &sparse, &())?))
            } else if let Some(codec) = dtype.codec().filter(|_| dtype != entry.dtype) {
                let calibration = options.calibration.as_ref().filter(|_| codec == Codec::Nuq);
                let statistics =
                    calibration.map_or(Ok(None), |calibration| calibration.statistics(entry))?;
                (
                    dtype.size_of(entry.shape.count()),
                    Some(writer.encode_with(Encoder::new(entry, codec, statistics)?)?),
                )
            } else {
                writer.add(entry)?;
                (entry.stored_bytes(), None)
            };
        tensors.push(Packed { source: entry.clone(), dtype, bytes, distortion });
    }
    writer.add_attachments(store)?;
    Ok(PackReport { tensors, file_bytes: writer.finish()?.bytes, uncalibrated })
}

/// The entry pruned, or its blocks converted, if it needs either.
fn in_new_blocks(
    entry: &Entry,
    dtype: DType,
    density: Option<Density>,
) -> Result<Option<Entry>, Error> {
    let present = entry.block_sparse().ok();
    let matrix = match (density, present) {
        (Some(density), _) => {
            let read = |start, out: &mut [f32]| entry.read_f32(start, out);
            let pruned = BlockSparse::prune_rows(
                entry.shape.clone(),
                &read,
                density,
                Block::FourByFour,
                dtype,
            );
            match present.and_then(BlockSparse::bias) {
                Some(bias) => pruned.and_then(|pruned| pruned.with_bias(bias)),
                None => pruned,
            }
        }
        (None, Some(matrix)) if dtype != entry.dtype => matrix.convert(dtype),
        _ => return Ok(None),
    };
    entry.check()?;
    let sparse =
        Entry::from_block_sparse(&entry.name, matrix.map_err(|error| entry.locate(error))?);
    sparse.with_source_dtype(entry.source_dtype).map(Some)
}

struct Counting<W> {
    out: W,
    bytes: u64,
}

impl<W: Write> Write for Counting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(bytes).inspect(|&written| self.bytes += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
