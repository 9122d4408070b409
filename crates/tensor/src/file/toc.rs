//! gemma.cpp's table of contents. packmat writes one too, so that gemma.cpp can read its files.

use packmat_fields::{Record, Visitor};

use crate::{Bytes, Codec, DType, Entry, Error, MAX_METADATA_BYTES, Shape};

/// The key of the blob.
pub const KEY: &str = "toc";

/// The types with higher numbers are packmat's own, and gemma.cpp may give those to others.
const LAST_TYPE: u32 = 8;

/// The first byte of a key in the files of gemma.cpp 0.1.4 and before, and the codec it stands for.
pub const PREFIXES: [(char, Codec); 5] =
    [('F', Codec::F32), ('B', Codec::Bf16), ('$', Codec::Sfp), ('2', Codec::Nuq), ('I', Codec::I8)];

/// What the `toc` says about one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// The key of its blob.
    pub key: String,
    /// Its type.
    pub dtype: DType,
    /// What stands for that in the file.
    number: u32,
    /// Rows and columns; only the columns if there is one row, which is how vectors are listed.
    pub shape: Vec<usize>,
    /// What the decoded values are multiplied by.
    pub scale: f32,
}

impl Row {
    /// The tensor, given its blob.
    ///
    /// # Errors
    ///
    /// It fails if the blob's size or the scale does not suit the row.
    pub fn entry(&self, name: &str, blob: Bytes) -> Result<Entry, Error> {
        if self.dtype == DType::Unknown {
            let what = format!("type {}", self.number);
            return Ok(Entry::unknown(name, Shape::new(&self.shape)?, blob, what));
        }
        Entry::from_bytes(name, self.dtype, &self.shape, blob)?.with_scale(self.scale)
    }

    /// The key without its type prefix, if it has one.
    pub fn unprefixed(&self) -> Option<&str> {
        let (prefix, _) = PREFIXES.into_iter().find(|&(_, codec)| self.dtype == codec.into())?;
        self.key.strip_prefix(prefix)
    }
}

#[derive(Clone)]
struct Stored {
    key: String,
    dtype: u32,
    element_bytes: u32,
    elements: u32,
    rows: u32,
    cols: u32,
    scale: f32,
    stride: u32,
}

impl Default for Stored {
    fn default() -> Self {
        Self {
            key: String::new(),
            dtype: 0,
            element_bytes: 0,
            elements: 0,
            rows: 0,
            cols: 0,
            scale: 1.0,
            stride: 0,
        }
    }
}

impl Record for Stored {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
        v.field(&mut self.key)?;
        v.field(&mut self.dtype)?;
        v.field(&mut self.element_bytes)?;
        v.field(&mut self.elements)?;
        v.field(&mut self.rows)?;
        v.field(&mut self.cols)?;
        v.field(&mut self.scale)?;
        v.field(&mut self.stride)
    }
}

/// Parses the blob.
///
/// # Errors
///
/// It fails if the blob is damaged or past the limit.
pub fn read(mut bytes: &[u8]) -> Result<Vec<Row>, Error> {
    Error::check_limit("the size of the toc", bytes.len() as u64, MAX_METADATA_BYTES)?;
    let mut rows = Vec::new();
    while !bytes.is_empty() {
        let message = packmat_fields::read::<Stored>(bytes)?;
        let Stored { key, dtype: number, rows: height, cols, scale, .. } = message.value;
        let dtype = DType::from_number(number).filter(|_| number <= LAST_TYPE);
        let dtype = dtype.unwrap_or(DType::Unknown);
        let cols = cols as usize;
        let shape = if height == 1 { vec![cols] } else { vec![height as usize, cols] };
        rows.push(Row { key, dtype, number, shape, scale });
        bytes = message.rest;
    }
    Ok(rows)
}

/// Appends a row for the tensor under `key`, if gemma.cpp can describe it.
pub(super) fn append(
    toc: &mut Vec<u8>,
    key: &str,
    shape: &Shape,
    dtype: DType,
    scale: f32,
) -> Result<(), Error> {
    let count = shape.count();
    let known = PREFIXES.iter().any(|&(_, codec)| dtype == codec.into());
    // Types with groups count their bytes as elements.
    let elements = if dtype.bits().is_some() { count } else { dtype.size_of(count) };
    if !known || count == 0 || count.max(elements) > u32::MAX as usize {
        return Ok(());
    }
    let [rows, cols] = shape.rows_and_cols().map(|len| len as u32);
    let element_bytes = dtype.alignment() as u32;
    let elements = elements as u32;
    let row = Stored {
        key: key.into(),
        dtype: dtype.number(),
        element_bytes,
        elements,
        rows,
        cols,
        scale,
        stride: cols,
    };
    Ok(packmat_fields::write(&row, toc)?)
}
