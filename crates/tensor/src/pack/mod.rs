//! Compressing a whole model.

mod budget;
mod by_rows;
mod calibration;
mod choice;
mod embedding;
mod encoding;
mod expert_means;
mod ggml;
mod harm;
mod mix;
mod moments;
mod options;
mod plan;
mod sensitive;
mod trellis;

use std::io::{self, Write};

pub use budget::BitsPerWeight;
pub use by_rows::{EncodedTensor, InputFeedback, RowEncoder};
pub use calibration::Calibration;
pub use choice::Misfit;
pub use encoding::Encoding;
pub use expert_means::{ExpertPrior, average_by_expert};
pub use harm::{Harm, Widened};
pub(crate) use moments::Moments;
pub use moments::run_stage;
pub use options::PackOptions;
pub use plan::{Choice, PackPlan};
pub use sensitive::Sensitive;

use crate::file::{Form, Sink, check_foreign_blobs};
use crate::model::diff::distortion;
use crate::{
    Block, BlockSparse, DType, Density, Distortion, Entry, Error, Progress, Store, StoreWriter,
};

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
    /// What was lost, measured in f32, unless its bytes were copied.
    pub distortion: Option<Distortion>,
    /// How many weights lay outside the range of its fixed-point type.
    pub clipped: usize,
    /// Why it was kept, if it has two or more dimensions and the codec would have rounded it.
    pub spared: Option<Sensitive>,
    /// Why its shape gave it another type than the one that was asked for.
    pub misfit: Option<Misfit>,
    /// Why its values gave it a wider type.
    pub widened: Option<Widened>,
    is_insisted: bool,
}

impl Packed {
    /// Whether the type that [`PackOptions::tensor`] insisted on lost most of the values that it changed,
    /// as when a few are so large that the others round to nothing. The SNR does not show that.
    pub fn is_wiped_out(&self) -> bool {
        let wiped = |distortion: Distortion| {
            let changed = distortion.count() - distortion.exact();
            distortion.lost() > (changed / 2).max(distortion.count() / 8)
        };
        self.is_insisted && self.distortion.is_some_and(wiped)
    }

    /// Whether it went from one of the compressed types to another, which adds their errors up.
    pub fn is_requantized(&self) -> bool {
        let lossy = self.distortion.is_some_and(|distortion| !distortion.is_exact());
        lossy && self.source.dtype.is_compressed() && self.dtype.is_compressed()
    }
}

/// What [`pack`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PackReport {
    /// The tensors, in order.
    pub tensors: Vec<Packed>,
    /// The size of the whole file.
    pub file_bytes: u64,
    /// The tensors that got `nuq`, a trellis codec or one of ggml's types without statistics,
    /// although a calibration was given.
    pub uncalibrated: Vec<String>,
    /// The matrices whose type a mix chose without a measured sensitivity.
    pub unmeasured: Vec<String>,
}

/// Writes `store` to `out` as an `.sbs` file, in pieces and in the caller's rayon pool. The bytes
/// are the same on every CPU and thread count. For a file, pass an [`AtomicFile`](crate::AtomicFile).
///
/// Matrices that are [known](Entry::has_inputs_first) to be `[in, out]` are stored transposed.
///
/// # Errors
///
/// It fails before it writes if the options do not suit the model, as when a glob matches nothing.
/// Later it fails if a tensor is damaged, if a codec cannot hold a value, if `out` fails, or if
/// `progress` asks to stop.
pub fn pack(
    store: &Store,
    out: impl Write,
    options: &PackOptions,
    progress: &dyn Progress,
) -> Result<PackReport, Error> {
    write_sbs(&plan_sbs(store, options, progress)?, out)
}

/// The first half of [`pack`].
///
/// # Errors
///
/// It fails if the options do not suit the model.
pub fn plan_sbs<'a>(
    store: &'a Store,
    options: &PackOptions,
    progress: &'a dyn Progress,
) -> Result<PackPlan<'a>, Error> {
    check_foreign_blobs(store)?;
    PackPlan::new(store, options, progress)
}

/// The second half of [`pack`].
///
/// # Errors
///
/// It fails as that does.
pub fn write_sbs(plan: &PackPlan<'_>, out: impl Write) -> Result<PackReport, Error> {
    let (store, options, progress) = (plan.source, &plan.options, plan.progress);
    let mut writer = StoreWriter::new(Counting { out, bytes: 0 }, progress)?;
    let mut tensors = Vec::with_capacity(store.entries().len());
    for choice in plan.choices() {
        let choice = choice?;
        let entry = choice.entry();
        let dtype = choice.dtype();
        let blocks = in_new_blocks(entry, dtype, options.density_for(entry))?;
        let (bytes, distortion) = if let Some((sparse, _)) = &blocks {
            writer.add(sparse)?;
            (sparse.stored_bytes(), Some(distortion(entry, sparse, &())?))
        } else if let Some(tensor) = plan.adopted(&choice) {
            let fill = |write: Sink<'_>| plan.copy(tensor, write);
            (tensor.bytes.len(), Some(writer.tensor(entry, tensor.form, fill)?))
        } else if let Some(encoder) = plan.flat_encoder(&choice)? {
            (dtype.size_of(entry.shape.count()), Some(writer.encode_with(encoder)?))
        } else if let Some(codec) = dtype.trellis().filter(|_| dtype != entry.dtype) {
            let trellis = plan.trellis_plan(entry, codec)?;
            let geometry = trellis.geometry(codec);
            let fill = |write: Sink<'_>| trellis.encode(codec, progress, write);
            (geometry.bytes(), Some(writer.tensor(entry, Form::trellis(geometry), fill)?))
        } else {
            writer.add(entry)?;
            (entry.stored_bytes(), None)
        };
        let clipped = blocks.map_or(0, |(_, clipped)| clipped);
        tensors.push(Packed { clipped, ..plan.packed(&choice, bytes, distortion)? });
    }
    writer.add_attachments(store)?;
    Ok(plan.report(tensors, writer.finish()?.bytes))
}

/// The entry pruned, or its blocks converted, if it needs either; and how many weights that clipped.
fn in_new_blocks(
    entry: &Entry,
    dtype: DType,
    density: Option<Density>,
) -> Result<Option<(Entry, usize)>, Error> {
    let convert = || -> Result<_, Error> {
        let source = match (density, entry.block_sparse()) {
            (Some(density), _) => {
                let read = |start, out: &mut [f32]| entry.read_f32(start, out);
                let unclipped = if dtype.is_compressed() { DType::F32 } else { dtype };
                let pruned = BlockSparse::prune_rows(
                    entry.shape.clone(),
                    &read,
                    density,
                    Block::FourByFour,
                    unclipped,
                )?;
                entry.bias().map_or(Ok(pruned.clone()), |bias| pruned.with_bias(bias))?
            }
            (None, Ok(matrix)) if dtype != entry.dtype => matrix.clone(),
            _ => return Ok(None),
        };
        entry.verify_checksum()?;
        let outside = |&(_, weight): &(usize, f32)| match dtype {
            DType::Fixed16(format) => weight.abs() > -format.decode(i16::MIN),
            _ => false,
        };
        let clipped = (0..source.rows()).flat_map(|row| source.row(row)).filter(outside).count();
        let converted =
            Entry::from_block_sparse(entry.name(), source.convert(dtype)?).oriented_like(entry);
        Ok(Some((converted.with_source_dtype(entry.source_dtype)?, clipped)))
    };
    convert().map_err(|error| entry.locate(error))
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
