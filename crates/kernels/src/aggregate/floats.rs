//! Adding real numbers to f64 sums.

use multiversion::multiversion;
use packmat_codecs::Stream;
use packmat_simd::Target;
use packmat_tensor::{Codec, DType, Entry, TensorLayout, threads};

use crate::Error;
use crate::scratch::try_zeros;

/// Decoded values pass through a buffer of this many, in the first-level cache.
const STAGE: usize = 1024;
const TASK: usize = 1 << 18;

/// `sums += weight * entry`, where the lengths agree.
pub(super) fn add_entry(
    target: Target,
    sums: &mut [f64],
    entry: &Entry,
    weight: f64,
) -> Result<(), Error> {
    if !entry.is_real() {
        return Err(entry
            .locate(packmat_tensor::Error::unsupported(format!(
                "it is {}, not real numbers",
                entry.dtype()
            )))
            .into());
    }
    // Whatever can fail does so before the first sum changes.
    match entry.layout() {
        TensorLayout::Dense if entry.dtype() == DType::F64 => {
            sums.iter_mut()
                .zip(entry.tensor()?.values::<f64>()?)
                .for_each(|(sum, value)| *sum += weight * value);
        }
        TensorLayout::Dense if entry.dtype().codec().is_some() => {
            let stream = entry.stream()?;
            let task_len = if sums.len() <= 2 * TASK { 2 * TASK } else { TASK };
            threads::for_each_chunk(sums, task_len, |start, sums| {
                add_stream(target, sums, stream.slice(start..start + sums.len())?, weight)
            })?;
        }
        TensorLayout::Sparse => {
            let sparse = entry.sparse()?;
            let mut values = try_zeros(sparse.indices().len())?;
            add_entry(
                target,
                &mut values,
                &Entry::new(entry.name(), sparse.values().clone()),
                weight,
            )?;
            sparse
                .indices()
                .iter()
                .zip(values)
                .for_each(|(&index, value)| sums[index as usize] += value);
        }
        TensorLayout::BlockSparse => {
            let matrix = entry.block_sparse()?;
            for (row, sums) in sums.chunks_mut(matrix.cols().max(1)).enumerate() {
                matrix.row(row).for_each(|(col, value)| sums[col] += weight * f64::from(value));
            }
        }
        _ => add_stream(target, sums, entry.to_f32()?[..].into(), weight)?,
    }
    Ok(())
}

fn add_stream(
    target: Target,
    sums: &mut [f64],
    values: Stream<'_>,
    weight: f64,
) -> Result<(), packmat_tensor::Error> {
    if let Some(bytes) = values.plain_bytes(Codec::F32) {
        accumulate(sums, bytes.as_chunks().0, weight);
        return Ok(());
    }
    let mut stage = [0.0; STAGE];
    for (index, sums) in sums.chunks_mut(STAGE).enumerate() {
        let stage = &mut stage[..sums.len()];
        values.slice(index * STAGE..index * STAGE + sums.len())?.decode(target, stage)?;
        accumulate(sums, bytemuck::cast_slice(stage), weight);
    }
    Ok(())
}

/// Memory bounds this, and 512 bits are no faster. It is not fused, so that every CPU gives the
/// same sums.
#[multiversion(targets("x86_64+avx2"))]
fn accumulate(sums: &mut [f64], values: &[[u8; 4]], weight: f64) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += weight * f64::from(f32::from_le_bytes(value));
    }
}
