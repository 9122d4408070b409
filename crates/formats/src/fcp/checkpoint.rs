//! The checkpoint: a magic, then names and messages with their lengths, then an end marker.

use std::io::Write;

use packmat_tensor::{Bytes, Progress, Store};
use prost::encoding::{decode_varint, encode_varint};

use super::proto::{Prepared, read_named};
use crate::{Error, ErrorKind, Format};

const MAGIC: &[u8] = b"FCv1";
const END: [u8; 4] = [0; 4];
/// Federated Compute's own reader counts bytes in an i32.
const MAX_BYTES: usize = i32::MAX as usize;

/// Lists the tensors of a checkpoint.
///
/// # Errors
///
/// It fails if the file is damaged or ends before its end marker, if a type is unknown, and if two
/// tensors share a name.
pub fn read_checkpoint(file: Bytes) -> Result<Store, Error> {
    Format::FcCheckpoint.expect(&file)?;
    let mut at = MAGIC.len();
    let mut next = || {
        let mut rest = &file[at..];
        if END.starts_with(rest) {
            return Ok(None);
        }
        let part = decode_varint(&mut rest).ok().and_then(|len| {
            let start = file.len() - rest.len();
            at = start.checked_add(len.try_into().ok()?)?;
            file.slice(start..at)
        });
        part.map(Some).ok_or_else(|| ErrorKind::Truncated("it ends inside a tensor".into()))
    };
    let mut store = Store::default();
    while let Some(name) = next()? {
        let name = str::from_utf8(&name).ok().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| {
            Error::invalid("a name is empty or not UTF-8, or data follows the end marker")
        })?;
        let message = next()?
            .ok_or_else(|| ErrorKind::Truncated("its last tensor has only a name".into()))?;
        store.insert(read_named(message, Some(name)).map_err(|error| error.in_tensor(name))?)?;
    }
    // Any part of the marker shows that no tensor is missing.
    if at == file.len() {
        return Err(ErrorKind::Truncated("it ends without its end marker".into()).into());
    }
    Ok(store)
}

/// Streams the tensors of `store` to `out`, as [`Store::unpacked`] gives them. f16 and bf16 become f32.
///
/// # Errors
///
/// Before it writes anything, it fails for an empty name, a type that Federated Compute lacks, a
/// checksum that does not match, or more than 2 GiB. It also fails if writing does, or if
/// `progress` asks to stop.
pub fn write_checkpoint(
    store: &Store,
    mut out: impl Write,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let mut tensors = Vec::new();
    let mut total = (MAGIC.len() + END.len()) as u64;
    for entry in store.unpacked(Some(packmat_tensor::DType::F32))?.entries() {
        if entry.name().is_empty() {
            return Err(entry.locate(Error::invalid(
                "an empty name would be taken for the end of the checkpoint",
            )));
        }
        let message = Prepared::new(entry)?;
        let mut frame = Vec::new();
        encode_varint(entry.name().len() as u64, &mut frame);
        frame.extend(entry.name().as_bytes());
        encode_varint(message.len(), &mut frame);
        total += frame.len() as u64 + message.len();
        Error::check_limit("the size of the checkpoint", total, MAX_BYTES)?;
        tensors.push((frame, message));
    }
    out.write_all(MAGIC)?;
    for (frame, message) in tensors {
        out.write_all(&frame)?;
        message.write(&mut out, progress)?;
    }
    out.write_all(&END)?;
    Ok(out.flush()?)
}
