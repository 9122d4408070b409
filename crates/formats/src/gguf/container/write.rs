//! Writing a file that ggml accepts.

use std::io::Write;

use packmat_tensor::{
    DType, Entry, MAX_METADATA_BYTES, PackOptions, PackPlan, PackReport, Progress, Store,
    TensorLayout,
};

use super::cursor::put_string;
use super::{ALIGNMENT_KEY, Metadata, SPLIT_PREFIX, USUAL_ALIGNMENT, Value, origins, types};
use crate::Error;
use crate::gguf::{file_type, is_model};

const MOST_NAME_BYTES: usize = 63;
const MOST_DIMENSIONS: usize = 4;

/// Writes `store` to `out` as a GGUF file of version 3, as [`pack`](packmat_tensor::pack) writes an
/// `.sbs` file. Take both `store` and `options` from [`convert`](crate::gguf::convert).
///
/// # Errors
///
/// Before it writes anything, it fails for what ggml would refuse: a type that GGUF lacks, more
/// than four dimensions, a name of more than 63 bytes, or an array of arrays. After that, it fails
/// as [`pack`](packmat_tensor::pack) does.
pub fn pack(
    store: &Store,
    out: impl Write,
    options: &PackOptions,
    progress: &dyn Progress,
) -> Result<PackReport, Error> {
    write(&plan(store, options, progress)?, out)
}

/// The first half of [`pack`].
///
/// # Errors
///
/// It fails if the options do not suit the model.
pub fn plan<'a>(
    store: &'a Store,
    options: &PackOptions,
    progress: &'a dyn Progress,
) -> Result<PackPlan<'a>, Error> {
    let mut options = options.clone();
    options.widen_only_to(types::has_type);
    if options.is_mix() {
        options.set_overhead(most_overhead(store)?);
    }
    PackPlan::new(store, &options, progress)
}

/// An upper bound for the header and the padding, whatever types the tensors get.
fn most_overhead(store: &Store) -> Result<u64, Error> {
    /// The keys that packing adds, but for the names that they list.
    const ADDED_KEYS: usize = 256;
    let of_tensor = |entry: &Entry| {
        // It is listed, and both keys of the origins may name it.
        let names = 3 * (size_of::<u64>() + entry.name().len());
        names
            + 2 * size_of::<u32>()
            + (entry.shape().len() + 1) * size_of::<u64>()
            + USUAL_ALIGNMENT
    };
    let tensors: usize = store.entries().iter().map(of_tensor).sum();
    Ok((all_metadata(store)?.header(0).len() + ADDED_KEYS + tensors + USUAL_ALIGNMENT) as u64)
}

/// The second half of [`pack`].
///
/// # Errors
///
/// It fails as that does.
pub fn write(plan: &PackPlan<'_>, mut out: impl Write) -> Result<PackReport, Error> {
    let (store, options) = (plan.source(), plan.options());
    let choices = plan.choices().collect::<Result<Vec<_>, _>>()?;
    let mut metadata = all_metadata(store)?;
    // Only now are the types of a mix known. A recipe keeps its own label.
    if options.is_mix() && !options.limits_tensors() && is_model(store) {
        metadata = file_type::labelled(
            &metadata,
            choices.iter().map(|choice| (choice.entry(), choice.dtype())),
        );
    }
    origins::record(&choices, &mut metadata);
    let mut header = metadata.header(choices.len());
    let mut data_bytes = 0;
    for choice in &choices {
        let entry = choice.entry();
        let dtype = choice.dtype();
        list_tensor(entry, dtype, options, data_bytes, &mut header)
            .map_err(|error| entry.locate(error))?;
        data_bytes += dtype.size_of(entry.shape().count()).next_multiple_of(USUAL_ALIGNMENT) as u64;
    }
    Error::check_limit("the size of the header", header.len() as u64, MAX_METADATA_BYTES)?;
    header.extend(padding(header.len()));
    out.write_all(&header)?;

    let mut tensors = Vec::new();
    for choice in &choices {
        let packed = plan.write_dense(choice, |piece| Ok(out.write_all(piece)?))?;
        out.write_all(padding(packed.bytes))?;
        tensors.push(packed);
    }
    out.flush()?;
    Ok(plan.report(tensors, header.len() as u64 + data_bytes))
}

fn padding(after: usize) -> &'static [u8] {
    &[0; USUAL_ALIGNMENT][..after.next_multiple_of(USUAL_ALIGNMENT) - after]
}

/// The typed metadata and the store's strings, without what described the layout of another file.
fn all_metadata(store: &Store) -> Result<Metadata, Error> {
    let mut metadata = Metadata::of(store)?.unwrap_or_default();
    for (key, text) in store.metadata() {
        match metadata.get(key) {
            // The typed value may have bytes that are not UTF-8, and so be the more exact one.
            Some(typed) if typed.to_string() == *text => {}
            None | Some(Value::String(_)) if !key.is_empty() => metadata.insert(key, text.as_str()),
            _ => {
                let message = format!("GGUF cannot hold the text {text:?} under the key {key:?}");
                return Err(store.locate(Error::unsupported(message)));
            }
        }
    }
    if let Some(key) = metadata.first_nested() {
        let message =
            format!("the key {key:?} holds an array of arrays, for which ggml refuses a file");
        return Err(store.locate(Error::unsupported(message)));
    }
    Ok(metadata.without(|key| key == ALIGNMENT_KEY || key.starts_with(SPLIT_PREFIX)))
}

fn list_tensor(
    entry: &Entry,
    dtype: DType,
    options: &PackOptions,
    offset: u64,
    header: &mut Vec<u8>,
) -> Result<(), Error> {
    let type_id = types::id_of(dtype)
        .ok_or_else(|| Error::unsupported(format!("GGUF has no type {dtype}")))?;
    if entry.layout() != TensorLayout::Dense && dtype == entry.dtype() || options.prunes(entry) {
        return Err(Error::unsupported("GGUF has no sparse tensors"));
    }
    if entry.scale() != 1.0 && dtype == entry.dtype() {
        return Err(Error::unsupported("GGUF has no place for its scale"));
    }
    Error::check_limit(
        "the length of its name in GGUF",
        entry.name().len() as u64,
        MOST_NAME_BYTES,
    )?;
    Error::check_limit(
        "its number of dimensions in GGUF",
        entry.shape().len() as u64,
        MOST_DIMENSIONS,
    )?;
    put_string(entry.name(), header);
    header.extend((entry.shape().len() as u32).to_le_bytes());
    header.extend(entry.shape().iter().rev().flat_map(|&dim| (dim as u64).to_le_bytes()));
    header.extend(type_id.to_le_bytes());
    header.extend(offset.to_le_bytes());
    Ok(())
}
