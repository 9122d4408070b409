//! NumPy's `.npy` arrays.
//!
//! ```
//! use packmat_formats::npy;
//! use packmat_formats::tensor::{Bytes, Entry, Tensor};
//!
//! let mut file = Vec::new();
//! npy::write(&Entry::new("x", Tensor::from_values([2], vec![1f32, 2.0])?), &mut file, &())?;
//! assert_eq!(npy::read("x", Bytes::new(file))?.to_f32()?, [1.0, 2.0]);
//! # Ok::<(), packmat_formats::Error>(())
//! ```

use std::io::Write;

use packmat_relayout::{ElementSize, Layout};
use packmat_tensor::{Buffer, Bytes, DType, Entry, Progress, Shape};

use crate::{Error, ErrorKind, Format};

const TYPES: [(&str, DType); 13] = [
    ("b1", DType::Bool),
    ("u1", DType::UInt8),
    ("i1", DType::Int8),
    ("u2", DType::UInt16),
    ("i2", DType::Int16),
    ("u4", DType::UInt32),
    ("i4", DType::Int32),
    ("u8", DType::UInt64),
    ("i8", DType::Int64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::Complex64),
];

struct Header {
    dtype: DType,
    big_endian: bool,
    fortran_order: bool,
    shape: Shape,
}

impl Header {
    /// The text is a Python dictionary with three known keys.
    fn parse(text: &str) -> Result<Self, Error> {
        let text: String = text
            .chars()
            .filter(|c| !c.is_whitespace())
            .map(|c| if c == '"' { '\'' } else { c })
            .collect();
        let damaged = || Error::invalid("its header is not that of a plain array");
        let value = |opening: &str, closing: &[char]| {
            Some(text.split_once(opening)?.1.split_once(closing)?.0)
        };
        let descr = value("'descr':'", &['\'']).ok_or_else(damaged)?;
        let known =
            TYPES.iter().find(|pair| pair.0 == descr.trim_start_matches(['<', '>', '|', '=']));
        let (_, dtype) = known.ok_or_else(|| {
            Error::unsupported(format!(
                "its type {descr:?} is not a number type that packmat reads"
            ))
        })?;
        let fortran_order = value("'fortran_order':", &[',', '}'])
            .and_then(|flag| flag.to_lowercase().parse().ok());
        let dims = value("'shape':(", &[')']).ok_or_else(damaged)?.split_terminator(',');
        let dims: Vec<usize> = dims
            .map(|dim| dim.trim_end_matches('L').parse())
            .collect::<Result<_, _>>()
            .map_err(|_| damaged())?;
        Ok(Self {
            dtype: *dtype,
            big_endian: descr.starts_with('>'),
            fortran_order: fortran_order.ok_or_else(damaged)?,
            shape: Shape::new(dims)?,
        })
    }
}

/// Reads an array as the tensor `name`. Only one in Fortran order or big-endian is copied.
///
/// # Errors
///
/// It fails if the file is damaged, or holds anything but one array of numbers.
pub fn read(name: &str, file: Bytes) -> Result<Entry, Error> {
    Format::Npy.expect(&file)?;
    let part = |start: usize, len: usize| {
        let end = start.saturating_add(len);
        file.slice(start..end).ok_or_else(|| {
            ErrorKind::Truncated(format!("it has {} of at least {end} bytes", file.len()))
        })
    };
    let width = match part(6, 2)?[0] {
        1 => 2,
        2 | 3 => 4,
        version => return Err(Error::unsupported(format!("its version {version} is unknown"))),
    };
    let header_len =
        part(8, width)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    Error::check_limit("the size of its header", header_len as u64, 1 << 20)?;
    let Header { dtype, big_endian, fortran_order, shape } =
        Header::parse(&String::from_utf8_lossy(&part(8 + width, header_len)?))?;
    let mut values = part(8 + width + header_len, dtype.size_of(shape.count()))?;
    if file.len() > 8 + width + header_len + values.len() {
        return Err(Error::invalid(
            "it goes on after its array, as when several are saved into one file",
        ));
    }
    if big_endian {
        let mut swapped = Buffer::copy_of(&values)?;
        swapped.chunks_mut(dtype.alignment()).for_each(<[u8]>::reverse);
        values = swapped.into();
    }
    if fortran_order {
        let (stored, axes): (Vec<usize>, Vec<usize>) =
            (0..shape.len()).rev().map(|axis| (shape[axis], axis)).unzip();
        let mut ordered = Buffer::zeroed(values.len())?;
        let layout = ElementSize::new(dtype.size_of(1))
            .and_then(|size| Layout::permuted(&stored, &axes, size));
        layout
            .and_then(|layout| layout.plan().to_dense(&values, &mut ordered))
            .map_err(Error::invalid)?;
        values = ordered.into();
    }
    Entry::from_bytes(name, dtype, shape, values)
}

/// Streams a tensor to `out`, in its source type. NumPy has no bf16, so that becomes f32.
/// A transposed matrix is turned back.
///
/// # Errors
///
/// It fails for a type that NumPy lacks, for a layer with a bias, if the checksum does not match,
/// if writing fails, and if `progress` asks to stop.
pub fn write(entry: &Entry, mut out: impl Write, progress: &dyn Progress) -> Result<(), Error> {
    entry.expect_no_bias()?;
    entry.verify_checksum()?;
    let entry = entry
        .decoded(if entry.source_dtype() == DType::Bf16 {
            DType::F32
        } else {
            entry.source_dtype()
        })?
        .in_model_orientation()?;
    let known = TYPES.iter().find(|pair| pair.1 == entry.dtype());
    let (descr, _) = known.ok_or_else(|| {
        entry.locate(Error::unsupported(format!("npy cannot hold {}", entry.dtype())))
    })?;
    let order = if entry.dtype().size_of(1) == 1 { '|' } else { '<' };
    let dims: Vec<String> = entry.shape().iter().map(usize::to_string).collect();
    let dims = dims.join(", ") + if dims.len() == 1 { "," } else { "" };
    let header =
        format!("{{'descr': '{order}{descr}', 'fortran_order': False, 'shape': ({dims}), }}");
    // Ten bytes come before the header, and the values start on a cache line.
    let len = (10 + header.len() + 1).next_multiple_of(64) - 10;
    out.write_all(b"\x93NUMPY\x01\x00")?;
    out.write_all(&(len as u16).to_le_bytes())?;
    writeln!(out, "{header:0$}", len - 1)?;
    entry.for_each_piece(progress, |piece| Ok(out.write_all(piece)?))?;
    Ok(out.flush()?)
}
