//! Tensors that are made of runs of other tensors, on demand.

use packmat_tensor::{DType, Entry, Shape, TensorLayout};

use crate::Error;

/// A tensor of `dims` whose run `i`, of `run` values, is the source and position `place(i)`.
///
/// The stored bytes are copied where that is possible. Where runs would cut groups, or the sources
/// are trellis-coded or differ in type or scale, the result is their values as f32.
pub(crate) fn gather(
    name: &str,
    dims: [usize; 2],
    sources: &[&Entry],
    run: usize,
    place: impl Fn(usize) -> (usize, usize) + Send + Sync + 'static,
) -> Result<Entry, Error> {
    // No bytes vouch for the shape of a tensor of an unknown type.
    sources.iter().try_for_each(|source| source.expect_known())?;
    let shape = Shape::new(dims)?;
    let first = sources[0];
    let runs = shape.count().checked_div(run).unwrap_or(0);
    let group = first.dtype().group_len();
    let alike = sources
        .iter()
        .all(|source| (source.dtype(), source.scale()) == (first.dtype(), first.scale()));
    let whole_groups = (runs == 1 || run.is_multiple_of(group))
        && (0..runs).all(|i| place(i).1.is_multiple_of(group));
    let sources: Vec<Entry> = if alike && whole_groups && first.layout() == TensorLayout::Dense {
        sources.iter().map(|&source| source.clone()).collect()
    } else {
        sources.iter().map(|source| source.decoded(DType::F32)).collect::<Result<_, _>>()?
    };
    let dtype = sources[0].dtype();
    let scale = sources[0].scale();
    let entry = Entry::computed(name, dtype, shape, move |mut start, mut out| {
        while !out.is_empty() {
            let (source, at) = place(start / run);
            let within = start % run;
            let (part, rest) = out.split_at_mut(dtype.size_of(run - within).min(out.len()));
            sources[source].read_bytes(at + within, part)?;
            (start, out) = (start + run - within, rest);
        }
        Ok(())
    })?;
    entry.with_scale(scale)?.with_source_dtype(first.source_dtype())
}

/// `rows` rows of a matrix, from `first` on.
pub(crate) fn rows(name: &str, source: &Entry, first: usize, rows: usize) -> Result<Entry, Error> {
    let [all, cols] = source.shape().rows_and_cols();
    if rows == all {
        return Ok(source.clone().renamed(name));
    }
    let dtype = source.dtype();
    let start = first * cols;
    let range = dtype.size_of(start)..dtype.size_of(start + rows * cols);
    let in_place = source.stored().filter(|_| start.is_multiple_of(dtype.group_len()));
    if let Some(bytes) = in_place.and_then(|bytes| bytes.slice(range)) {
        return Entry::from_bytes(name, dtype, [rows, cols], bytes)?
            .with_scale(source.scale())?
            .with_source_dtype(source.source_dtype());
    }
    gather(name, [rows, cols], &[source], rows * cols, move |_| (0, first * cols))
}
