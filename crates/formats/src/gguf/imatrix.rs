//! llama.cpp's importance matrices, which hold the mean square of each input of each matrix.

use std::io::Write;

use packmat_tensor::{DType, Encoding, Entry, ExpertPrior, PackOptions, Shape, Store, Tensor};

use super::container::Cursor;
use super::model::{gguf_names, hugging_face_names, stored_names};
use super::{Metadata, is_model, pack};
use crate::Error;
use crate::text_model::spellings;

/// The statistics in `store`, which may be an importance matrix or packmat's own. Each is found both
/// under llama.cpp's name for its matrix and under Hugging Face's.
pub(crate) fn statistics_under_all_names(mut store: Store) -> Result<Store, Error> {
    if store.metadata().get("general.type").is_some_and(|kind| kind == "imatrix") {
        store = store.with_entries(mean_squares(&store)?)?;
        store.metadata_mut().clear();
    }
    let own = store.entries().iter().map(|entry| (entry.name().into(), entry.name().into()));
    let described: Vec<(String, String)> = own.chain(store.metadata().clone()).collect();
    for (name, tensor) in described {
        let matrix = name.strip_suffix(".sensitivity").unwrap_or(&name);
        let suffix = &name[matrix.len()..];
        for in_gguf in gguf_names(matrix).into_iter().chain([matrix.into()]) {
            let hugging_face =
                hugging_face_names(&in_gguf).into_iter().flat_map(|name| spellings(&name));
            for alias in hugging_face.chain([in_gguf]) {
                store.metadata_mut().entry(alias + suffix).or_insert_with(|| tensor.clone());
            }
        }
    }
    Ok(store)
}

/// Writes an importance matrix that `llama-quantize` reads.
///
/// `matrices` has each one's name in a checkpoint, with the mean squares of its inputs as `[experts, cols]`.
/// The `model` has read `chunks` texts of up to `chunk_len` tokens, which came from `sources`.
///
/// # Errors
///
/// It fails if `out` does.
pub fn write_imatrix(
    model: &Store,
    matrices: &[Entry],
    sources: Vec<String>,
    [chunks, chunk_len]: [u32; 2],
    out: impl Write,
) -> Result<(), Error> {
    let mut file = Store::default();
    for matrix in matrices {
        let [experts, _] = matrix.shape().rows_and_cols();
        let names = if is_model(model) {
            stored_names(model, matrix.name())
        } else {
            gguf_names(matrix.name())
        };
        for name in names {
            // The means stand for the sums over one input.
            let counts = Entry::new(
                format!("{name}.counts"),
                Tensor::from_values([experts, 1], vec![1f32; experts])?,
            );
            if file.get(counts.name()).is_err() {
                file.insert(matrix.clone().renamed(format!("{name}.in_sum2")))?;
                file.insert(counts)?;
            }
        }
    }
    let mut metadata = Metadata::default();
    metadata.insert("general.type", "imatrix");
    metadata.insert("imatrix.datasets", sources);
    metadata.insert("imatrix.chunk_count", chunks);
    metadata.insert("imatrix.chunk_size", chunk_len);
    metadata.attach_to(&mut file);
    pack(&file, out, &PackOptions::default().codec(Encoding::Keep), &()).map(drop)
}

/// The file has sums and a count for each expert, or for a matrix.
fn mean_squares(file: &Store) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    for sums in file.entries().iter().filter(|entry| entry.shape().count() > 0) {
        let Some(name) = sums.name().strip_suffix(".in_sum2") else { continue };
        let [experts, cols] = sums.shape().rows_and_cols();
        let counts = file.get(&format!("{name}.counts"))?.clone().reshaped([experts])?.to_f32()?;
        // A matrix that met no token has no statistics.
        if counts.iter().sum::<f32>() != 0.0 {
            entries.push(means_on_demand(name, sums.clone(), counts, cols)?);
        }
    }
    Ok(entries)
}

/// Those of all the experts of a large model would take hundreds of megabytes.
fn means_on_demand(name: &str, sums: Entry, counts: Vec<f32>, cols: usize) -> Result<Entry, Error> {
    let prior = ExpertPrior::new(&sums.to_f32()?, &counts, cols);
    Entry::computed(name, DType::F32, Shape::new([sums.shape().count()])?, move |start, out| {
        let mut values = vec![0.0; out.len() / size_of::<f32>()];
        sums.read_f32(start, &mut values)?;
        for (at, value) in (start..).zip(&mut values) {
            *value = prior.mean(at % cols, *value, counts[at / cols]);
        }
        out.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    })
}

/// The older form, which has no magic: a count, and then for each matrix its name, the number of
/// chunks, and their sums of mean squares.
pub(crate) fn read_legacy_imatrix(bytes: &[u8]) -> Result<Store, Error> {
    let mut cursor = Cursor::new(bytes);
    let mut store = Store::default();
    for _ in 0..cursor.number::<u32>()? {
        let len: u32 = cursor.number()?;
        let name = str::from_utf8(cursor.take(len.into(), 1)?).map_err(Error::invalid)?;
        let chunks: u32 = cursor.number()?;
        let cols: u32 = cursor.number()?;
        let (sums, _) = cursor.take(cols.into(), size_of::<f32>())?.as_chunks();
        let means: Vec<f32> =
            sums.iter().map(|&sum| f32::from_le_bytes(sum) / chunks.max(1) as f32).collect();
        store.insert(Entry::new(name, Tensor::from_values([means.len()], means)?))?;
    }
    if store.entries().is_empty() { Err(Error::invalid("it lists no matrix")) } else { Ok(store) }
}
