//! The weighted mean of whole models.

use packmat_simd::Target;
use packmat_tensor::{BlockSparse, DType, Entry, Store};
use rayon::prelude::*;

use super::{check_weight, floats};
use crate::Error;
use crate::scratch::with_spare;

const TASK: usize = 1 << 14;

/// The weighted mean of models with the same tensors. Nothing is computed until the result is
/// read, and then only piece by piece.
///
/// Real numbers become f32, or stay f64. Other tensors must be equal in all the models. The
/// metadata and the side files are the first model's. Its block-sparse layers stay such, with
/// their bias, and are computed at once; other sparse tensors become dense.
pub fn average(models: &[(&Store, f64)]) -> Result<Store, Error> {
    models.iter().try_for_each(|&(_, weight)| check_weight(weight))?;
    let total: f64 = models.iter().map(|&(_, weight)| weight).sum();
    check_weight(total)?;
    let dense: Vec<Store> = models
        .iter()
        .map(|(model, _)| model.unpacked(Some(DType::F32)))
        .collect::<Result<_, _>>()?;
    for entry in dense[1..].iter().flat_map(Store::entries) {
        dense[0].get(entry.name())?;
    }
    let mean = |first: &Entry| {
        let mut terms = Vec::new();
        for (model, &(_, weight)) in dense.iter().zip(models) {
            let entry = model.get(first.name())?.expect_shape(first.shape())?;
            if !(first.is_real() && entry.is_real() || first.same_bytes(entry)?) {
                let message =
                    "it differs between the models, and only real numbers can be averaged";
                return Err(model
                    .locate(packmat_tensor::Error::invalid(message))
                    .in_tensor(first.name()));
            }
            terms.push((entry.clone(), weight / total));
        }
        if !first.is_real() {
            return Ok(first.clone());
        }
        let dtype = first.dtype();
        let entry =
            Entry::computed(first.name(), dtype, first.shape().clone(), move |start, out| {
                let tasks = out.par_chunks_mut(dtype.size_of(TASK)).enumerate();
                tasks.try_for_each(|(task, out)| {
                    mean_of_piece(&terms, dtype, start + task * TASK, out)
                })
            })?;
        entry.with_source_dtype(models[0].0.get(first.name()).map_or(dtype, Entry::source_dtype))
    };
    let means = dense[0]
        .with_entries(dense[0].entries().iter().map(mean).collect::<Result<Vec<_>, _>>()?)?;
    let entries = models[0].0.entries().iter().map(|original| in_its_layout(original, &means));
    Ok(means.with_entries(entries.collect::<Result<Vec<_>, _>>()?)?)
}

fn in_its_layout(original: &Entry, means: &Store) -> Result<Entry, packmat_tensor::Error> {
    let (name, mean) = (original.name(), means.get(original.name())?);
    let Ok(layer) = original.block_sparse() else { return Ok(mean.clone()) };
    let mut blocks = BlockSparse::from_nonzeros(mean.matrix()?, layer.block(), DType::F32)?;
    if layer.bias().is_some() {
        blocks = blocks.with_bias(&means.get(&format!("{name}.bias"))?.to_f32()?)?;
    }
    Entry::from_block_sparse(name, blocks).with_source_dtype(original.source_dtype())
}

/// The terms and `dtype` are f32 or f64.
fn mean_of_piece(
    terms: &[(Entry, f64)],
    dtype: DType,
    start: usize,
    out: &mut [u8],
) -> Result<(), packmat_tensor::Error> {
    let count = out.len() / dtype.size_of(1);
    with_spare(|buffer: &mut Vec<f64>| {
        buffer.resize(buffer.len().max(2 * count), 0.0);
        let (sums, values) = buffer[..2 * count].split_at_mut(count);
        sums.fill(0.0);
        add_terms(terms, start, values, sums)?;
        if dtype == DType::F64 {
            out.copy_from_slice(bytemuck::cast_slice(sums));
        } else {
            for (to, &sum) in out.as_chunks_mut().0.iter_mut().zip(&*sums) {
                *to = (sum as f32).to_le_bytes();
            }
        }
        Ok(())
    })
}

/// Adds each term's values from `start` on to `sums`. `values` is room for as many.
fn add_terms(
    terms: &[(Entry, f64)],
    start: usize,
    values: &mut [f64],
    sums: &mut [f64],
) -> Result<(), packmat_tensor::Error> {
    for (entry, share) in terms {
        let bytes = &mut bytemuck::cast_slice_mut(values)[..entry.dtype().size_of(sums.len())];
        entry.read_bytes(start, bytes)?;
        if entry.dtype() == DType::F32 {
            floats::add_stream(
                Target::default(),
                sums,
                bytemuck::cast_slice::<_, f32>(bytes).into(),
                *share,
            )?;
        } else {
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += share * value);
        }
    }
    Ok(())
}
