//! One `.safetensors` file.

use std::collections::BTreeMap;
use std::io::Write;

use packmat_tensor::{Bytes, DType, Entry, MAX_METADATA_BYTES, Progress, Store, counted};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;
use serde::de::value::StrDeserializer;
use serde_json::value::{RawValue, to_raw_value};

use crate::{Error, ErrorKind, Format};

const METADATA: &str = "__metadata__";

const TYPES: [(Dtype, DType); 22] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::UInt8),
    (Dtype::I8, DType::Int8),
    (Dtype::U16, DType::UInt16),
    (Dtype::I16, DType::Int16),
    (Dtype::U32, DType::UInt32),
    (Dtype::I32, DType::Int32),
    (Dtype::U64, DType::UInt64),
    (Dtype::I64, DType::Int64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F6_E2M3, DType::F6E2M3),
    (Dtype::F6_E3M2, DType::F6E3M2),
    (Dtype::F4, DType::F4),
];

/// Like [`TensorInfo`], for any name of a type.
#[derive(Deserialize)]
struct Listed {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

fn dtype_named(name: &str) -> Option<DType> {
    let theirs = Dtype::deserialize(StrDeserializer::<serde_json::Error>::new(name)).ok()?;
    TYPES.iter().find(|pair| pair.0 == theirs).map(|pair| pair.1)
}

fn damaged(error: serde_json::Error) -> Error {
    Error::invalid(format!("its header is not valid: {error}"))
}

fn check_header_size(len: u64) -> Result<(), Error> {
    Error::check_limit("the size of its header", len, MAX_METADATA_BYTES)
}

/// Lists the tensors of a file, in the order of their data, without copying or touching them.
///
/// # Errors
///
/// It fails if the file is of another format, truncated, damaged or past a limit.
pub fn read(file: Bytes) -> Result<Store, Error> {
    Format::Safetensors.expect(&file)?;
    let truncated = |needed: usize| {
        ErrorKind::Truncated(format!("it has {} of at least {needed} bytes", file.len()))
    };
    let header_len = file.first_chunk().map_or(0, |&len| u64::from_le_bytes(len));
    check_header_size(header_len)?;
    let data = 8 + header_len as usize;
    let header = file.get(8..data).ok_or_else(|| truncated(data))?;
    let mut header: BTreeMap<String, &RawValue> =
        serde_json::from_slice(header).map_err(damaged)?;

    let mut store = Store::default();
    if let Some(metadata) = header.remove(METADATA) {
        *store.metadata_mut() =
            serde_json::from_str::<Option<_>>(metadata.get()).map_err(damaged)?.unwrap_or_default();
    }
    let parse = |(name, info): (String, &RawValue)| match serde_json::from_str::<Listed>(info.get())
    {
        Ok(info) => Ok((info, name)),
        Err(error) => Err(damaged(error).in_tensor(&name)),
    };
    let mut tensors = header.into_iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    tensors.sort_by_key(|(info, _)| info.data_offsets);

    let mut next = 0;
    for (Listed { dtype, shape, data_offsets: (start, end) }, name) in tensors {
        let fail = |error: Error| error.in_tensor(&name);
        let shape = packmat_tensor::Shape::new(shape).map_err(fail)?;
        if start != next || end < start {
            return Err(fail(Error::invalid(format!(
                "its data lies at {start}..{end}, but the data before it ends at {next}"
            ))));
        }
        next = end;
        let end = data.saturating_add(end);
        let bytes = file.slice(data + start..end).ok_or_else(|| truncated(end))?;
        store.insert(match dtype_named(&dtype) {
            Some(dtype) => Entry::from_bytes(&name, dtype, shape, bytes)?,
            None => Entry::unknown(&name, shape, bytes, format!("type {dtype:?}")),
        })?;
    }
    match file.len() - data - next {
        0 => Ok(store),
        extra => {
            Err(Error::invalid(format!("it has {} after its last tensor", counted(extra, "byte"))))
        }
    }
}

/// Streams the tensors and the metadata of `store` to `out`, as [`Store::unpacked`] gives them.
///
/// # Errors
///
/// It fails for strings, if a checksum does not match, if writing fails, and if `progress` asks to
/// stop.
pub fn write(store: &Store, mut out: impl Write, progress: &dyn Progress) -> Result<(), Error> {
    let store = store.unpacked(None)?;
    // The widest first, so that every tensor is aligned to its type.
    let mut entries: Vec<&Entry> = store.entries().iter().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype().alignment()));

    let listed = entries.iter().map(|entry| (entry.name(), entry.dtype(), &entry.shape()[..]));
    write_header(listed, store.metadata(), &mut out).map_err(|error| {
        match error.tensor().map(|name| store.get(name)) {
            Some(Ok(entry)) => entry.locate(error),
            _ => error,
        }
    })?;
    entries
        .iter()
        .try_for_each(|entry| entry.for_each_piece(progress, |piece| Ok(out.write_all(piece)?)))?;
    Ok(out.flush()?)
}

/// Starts a file of tensors with these names, types and shapes. Their bytes must follow in that order.
///
/// # Errors
///
/// It fails for strings, for a header of more than 100 MB, and if writing fails.
#[doc(hidden)]
pub fn write_header<'a>(
    tensors: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
    metadata: &BTreeMap<String, String>,
    mut out: impl Write,
) -> Result<(), Error> {
    let mut header = BTreeMap::new();
    let mut end = 0usize;
    for (name, dtype, shape) in tensors {
        let Some(known) = TYPES.iter().find(|pair| pair.1 == dtype).filter(|_| name != METADATA)
        else {
            let message = format!(
                "safetensors cannot hold strings, or the name {METADATA}; an .fcv1 checkpoint can"
            );
            return Err(Error::unsupported(message).in_tensor(name));
        };
        let start = end;
        end = end
            .checked_add(dtype.size_of(shape.iter().product()))
            .ok_or_else(|| Error::invalid("it is too large to write").in_tensor(name))?;
        let info = TensorInfo { dtype: known.0, shape: shape.to_vec(), data_offsets: (start, end) };
        header.insert(name, to_raw_value(&info).map_err(damaged)?);
    }
    if !metadata.is_empty() {
        header.insert(METADATA, to_raw_value(metadata).map_err(damaged)?);
    }
    let mut header = serde_json::to_vec(&header).map_err(damaged)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    check_header_size(header.len() as u64)?;
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    Ok(out.write_all(&header)?)
}
