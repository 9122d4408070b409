//! Opening one file.

use packmat_tensor::{Bytes, DType, Entry, MAX_RANK, Shape, Store};

use super::cursor::Cursor;
use super::split::SplitPart;
use super::{ALIGNMENT_KEY, Metadata, USUAL_ALIGNMENT, Value, origins, types};
use crate::{Error, ErrorKind, Format};

const MAX_TENSORS: usize = 1 << 20;

/// Opens a GGUF file that is mapped or in memory. It checks the header, and touches no weights.
///
/// # Errors
///
/// It fails if the file is damaged or past the limits, and for one part of a split model, which
/// [`open`](crate::open) takes.
pub fn read(file: Bytes) -> Result<Store, Error> {
    let contents = Contents::of(&file)?;
    if let Some(SplitPart { index, count, .. }) = SplitPart::of(&contents.metadata)? {
        let message =
            format!("it is part {} of {count}, so it must be opened by its path", index + 1);
        return Err(Error::unsupported(message));
    }
    contents.into_store()
}

pub(super) struct Contents {
    pub(super) metadata: Metadata,
    pub(super) entries: Vec<Entry>,
}

/// What the header says about one tensor.
struct Listed<'a> {
    name: &'a str,
    shape: Shape,
    type_id: u32,
    /// From the start of the data.
    offset: u64,
}

impl Contents {
    pub(super) fn of(file: &Bytes) -> Result<Self, Error> {
        Format::Gguf.expect(file)?;
        let mut cursor = Cursor::new(file);
        let (metadata, count) = Metadata::parse(file, &mut cursor)?;
        Error::check_limit("the number of tensors", count, MAX_TENSORS)?;
        let listed =
            (0..count).map(|_| Listed::read(&mut cursor)).collect::<Result<Vec<_>, _>>()?;
        let alignment = alignment(&metadata)?;
        let data_start = cursor.position().next_multiple_of(alignment) as u64;

        // No bytes are given out twice, so that a small file cannot pose as a huge model.
        let holders = listed.iter().filter(|tensor| tensor.shape.count() > 0);
        let mut starts: Vec<u64> = holders.map(|tensor| tensor.offset).collect();
        starts.sort_unstable();
        let entry = |tensor: &Listed<'_>| {
            let next = starts.get(starts.partition_point(|&start| start < tensor.offset) + 1);
            let room = next.map(|next| next - tensor.offset);
            let entry = tensor
                .entry(file, data_start, room)
                .map_err(|error| error.in_tensor(tensor.name))?;
            let rest = (file.len() as u64).saturating_sub(data_start.saturating_add(tensor.offset));
            check_gap(&entry, room, rest, alignment).map(|()| entry)
        };
        Ok(Self { entries: listed.iter().map(entry).collect::<Result<_, _>>()?, metadata })
    }

    pub(super) fn into_store(self) -> Result<Store, Error> {
        let (entries, metadata) = origins::restore(self.entries, &self.metadata)?;
        let mut store = Store::default().with_entries(entries)?;
        metadata.attach_to(&mut store);
        Ok(store.with_inputs_first_marked(|_| None))
    }
}

/// Tensors follow one another without gaps, so one is the sign of a changed type or shape. `room` is
/// the distance to the next tensor, and `rest` that to the end of the file.
fn check_gap(entry: &Entry, room: Option<u64>, rest: u64, alignment: usize) -> Result<(), Error> {
    let count = entry.shape().count();
    let padded =
        |dtype: DType| (dtype.size_of(count) as u64).checked_next_multiple_of(alignment as u64);
    if count == 0 || entry.dtype() == DType::Unknown || padded(entry.dtype()) >= room.or(Some(rest))
    {
        return Ok(());
    }
    // Any bytes may follow the last tensor, unless they are just those that another type would take.
    if room.is_none() && types::all().all(|other| padded(other) != Some(rest)) {
        return Ok(());
    }
    Err(entry.locate(Error::invalid(format!(
        "as {} {} it takes {} bytes, but it has {}: the file is damaged",
        entry.dtype(),
        entry.shape(),
        entry.stored_bytes(),
        room.unwrap_or(rest)
    ))))
}

/// ggml wants a power of two, and the specification a multiple of 8.
fn alignment(metadata: &Metadata) -> Result<usize, Error> {
    match metadata.get(ALIGNMENT_KEY) {
        None => Ok(USUAL_ALIGNMENT),
        Some(Value::U32(bytes @ 1..=0x4000_0000)) if bytes.is_power_of_two() || bytes % 8 == 0 => {
            Ok(bytes as usize)
        }
        Some(other) => Err(Error::invalid(format!(
            "{ALIGNMENT_KEY} is the {} {other}, but must be a u32 and a power of two",
            other.type_name()
        ))),
    }
}

impl<'a> Listed<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Result<Self, Error> {
        let name = cursor.name()?;
        let shape = read_shape(cursor).map_err(|error| error.in_tensor(name))?;
        Ok(Self { name, shape, type_id: cursor.number()?, offset: cursor.number()? })
    }

    /// `room` is the distance to the next tensor's bytes.
    fn entry(&self, file: &Bytes, data_start: u64, room: Option<u64>) -> Result<Entry, Error> {
        let start = data_start.saturating_add(self.offset);
        let dtype = types::dtype_of(self.type_id);
        if let Some(DType::Ggml(codec)) = dtype {
            codec.check_cols(self.shape.rows_and_cols()[1])?;
        }
        let size = match dtype {
            _ if self.shape.count() == 0 => 0,
            Some(dtype) => dtype.size_of(self.shape.count()) as u64,
            None => room.unwrap_or((file.len() as u64).saturating_sub(start)),
        };
        if room.is_some_and(|room| size > room) {
            return Err(Error::invalid("its bytes overlap another tensor's: the file is damaged"));
        }
        let end = start.saturating_add(size);
        let range = if size == 0 { 0..0 } else { to_usize(start)..to_usize(end) };
        let bytes = file.slice(range).ok_or_else(|| {
            ErrorKind::Truncated(format!(
                "it has {} bytes, but this tensor ends at {end}",
                file.len()
            ))
        })?;
        match dtype {
            Some(dtype) => Entry::from_bytes(self.name, dtype, &self.shape, bytes),
            None => {
                let what = format!("ggml type {}", self.type_id);
                Ok(Entry::unknown(self.name, self.shape.clone(), bytes, what))
            }
        }
    }
}

fn to_usize(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

/// The file lists the dimensions innermost first.
fn read_shape(cursor: &mut Cursor<'_>) -> Result<Shape, Error> {
    let rank: u32 = cursor.number()?;
    Error::check_limit("the number of dimensions", rank.into(), MAX_RANK)?;
    let mut dims =
        (0..rank).map(|_| cursor.number().map(to_usize)).collect::<Result<Vec<_>, _>>()?;
    dims.reverse();
    Shape::new(dims)
}
