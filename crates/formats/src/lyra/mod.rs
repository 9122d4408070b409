//! Lyra's block-sparse layers.
//!
//! A layer is a folder and a prefix, followed by `bias.raw`, `mask.raw`, and `weights.raw` or
//! `fixed16_weights.raw`. Each is a bare dense array, and may be gzipped and end in `.gz`.
//!
//! ```no_run
//! use packmat_formats::{lyra, tensor::DType};
//!
//! let layer = lyra::read_layer("weights/", "gru_layer_", DType::Bf16)?;
//! println!("{} rows, of density {}", layer.rows(), layer.density());
//! # Ok::<(), packmat_formats::Error>(())
//! ```

mod array;

use std::collections::BTreeSet;
use std::path::Path;

use array::Array;
pub use array::Compression;
use packmat_tensor::{Block, BlockSparse, DType, Entry, Fixed, Matrix, Store};

use crate::Error;
use crate::recognize::file_names;

const BIAS: &str = "bias.raw";
const MASK: &str = "mask.raw";
const WEIGHTS: &str = "weights.raw";
const FIXED16_WEIGHTS: &str = "fixed16_weights.raw";

/// Reads a layer with its weights as `dtype`: f32, bf16 or fixed16.
///
/// They come from `weights.raw` if it exists. Otherwise `dtype` must be the format of
/// `fixed16_weights.raw`, which no file records. Blocks are 4×4 if the mask is made of such.
///
/// # Errors
///
/// It fails if a file is missing or damaged, if the files do not fit each other, and if `dtype`
/// does not suit them.
pub fn read_layer(
    folder: impl AsRef<Path>,
    prefix: &str,
    dtype: DType,
) -> Result<BlockSparse, Error> {
    let find = |name: &str| Array::find(folder.as_ref(), &format!("{prefix}{name}"));
    let bias_file = find(BIAS);
    let mask_file = find(MASK);
    let mut weights_file = find(WEIGHTS);
    let weights = if weights_file.exists() || !find(FIXED16_WEIGHTS).exists() {
        weights_file.read::<f32>()?
    } else {
        weights_file = find(FIXED16_WEIGHTS);
        let DType::Fixed16(format) = dtype else {
            let message = "its exponent bits are stored nowhere, and must be given";
            return Err(weights_file.locate(Error::for_want_of("lyra_fixed16", message)));
        };
        weights_file.read::<i16>()?.into_iter().map(|raw| format.decode(raw)).collect()
    };
    let bias = bias_file.read::<f32>()?;
    let mask = mask_file.read::<f32>()?;
    if mask.len() != weights.len() {
        return Err(mask_file.locate(Error::invalid(format!(
            "it has {} values for {} weights",
            mask.len(),
            weights.len()
        ))));
    }
    if !weights.len().is_multiple_of(bias.len()) {
        let message =
            format!("{} weights do not make {} rows, one for each bias", weights.len(), bias.len());
        return Err(weights_file.locate(Error::invalid(message)));
    }
    if let Some(index) = mask.iter().position(|&kept| kept != 0.0 && kept != 1.0) {
        return Err(mask_file
            .locate(Error::invalid(format!("value {index} is {}, not 0 or 1", mask[index]))));
    }
    let rows = bias.len();
    let cols = weights.len() / bias.len();
    let mask: Vec<bool> = mask.into_iter().map(|kept| kept == 1.0).collect();
    let like_its_corner =
        |row: usize, col: usize| mask[row * cols + col] == mask[row / 4 * 4 * cols + col / 4 * 4];
    let in_blocks =
        cols % 4 == 0 && (0..rows).all(|row| (0..cols).all(|col| like_its_corner(row, col)));
    let block = if in_blocks { Block::FourByFour } else { Block::OneByOne };
    let layer = BlockSparse::from_mask(Matrix::new(&weights[..], rows, cols)?, &mask, block, dtype);
    layer.map_err(|error| weights_file.locate(error))?.with_bias(&bias)
}

/// Reads every layer, named by its prefix without the last underscore.
pub(crate) fn read_folder(folder: &Path, fixed16: Option<Fixed<i16>>) -> Result<Store, Error> {
    let names = file_names(folder)?;
    let prefix_of = |name| {
        [BIAS, MASK, FIXED16_WEIGHTS, WEIGHTS]
            .iter()
            .find_map(|ending| str::trim_end_matches(name, ".gz").strip_suffix(ending))
    };
    let prefixes: BTreeSet<&str> = names.iter().map(String::as_str).filter_map(prefix_of).collect();
    if prefixes.is_empty() {
        return Err(Error::unsupported(format!(
            "no file in it ends in {BIAS}, {MASK} or {WEIGHTS}"
        )));
    }
    let mut store = Store::default();
    store.add_sources(
        names.iter().filter(|name| prefix_of(name).is_some()).map(|name| folder.join(name)),
    );
    for prefix in prefixes {
        let has_floats = Array::find(folder, &format!("{prefix}{WEIGHTS}")).exists();
        let dtype = fixed16.filter(|_| !has_floats).map_or(DType::F32, DType::Fixed16);
        let name = Some(prefix.strip_suffix('_').unwrap_or(prefix))
            .filter(|name| !name.is_empty())
            .unwrap_or("layer");
        store.insert(Entry::from_block_sparse(name, read_layer(folder, prefix, dtype)?))?;
    }
    Ok(store)
}

/// Writes a layer's bias, mask and float weights, and its fixed16 weights if it has those. Any
/// other files of an earlier layer with that prefix are removed, since they would be read instead.
///
/// # Errors
///
/// It fails for an empty layer, for a gzipped file that would hold more than 128 MiB, and if
/// writing fails.
pub fn write_layer(
    folder: impl AsRef<Path>,
    prefix: &str,
    layer: &BlockSparse,
    compression: Compression,
) -> Result<(), Error> {
    let rows = layer.rows();
    let cols = layer.cols();
    if rows * cols == 0 {
        return Err(Error::unsupported("Lyra's files cannot hold an empty layer"));
    }
    let array =
        |name: &str| Array::to_write(folder.as_ref(), &format!("{prefix}{name}"), compression);
    fn dense<T: Default + Clone>(
        layer: &BlockSparse,
        convert: impl Fn(f32) -> T,
    ) -> impl Iterator<Item = Vec<T>> {
        (0..layer.rows()).map(move |row| {
            let mut values = vec![T::default(); layer.cols()];
            layer.row(row).for_each(|(col, weight)| values[col] = convert(weight));
            values
        })
    }
    let mut files = vec![
        array(BIAS).write([layer.bias().map_or_else(|| vec![0.0; rows], <[f32]>::to_vec)])?,
        array(MASK).write(dense(layer, |_| 1f32))?,
        array(WEIGHTS).write(dense(layer, |weight| weight))?,
    ];
    if let DType::Fixed16(format) = layer.dtype() {
        files.push(array(FIXED16_WEIGHTS).write(dense(layer, |weight| format.encode(weight)))?);
    }
    let written = files.len();
    files.into_iter().try_for_each(packmat_tensor::AtomicFile::commit)?;
    for (index, name) in [BIAS, MASK, WEIGHTS, FIXED16_WEIGHTS].into_iter().enumerate() {
        for form in [Compression::Raw, Compression::Gzip] {
            if form != compression || index >= written {
                Array::to_write(folder.as_ref(), &format!("{prefix}{name}"), form).remove()?;
            }
        }
    }
    Ok(())
}
