//! One `TensorProto`.

use std::io::Write;

use packmat_tensor::{Bytes, DType, Entry, Progress, Shape, Tensor};
use prost::Message;
use prost::encoding::{WireType, decode_varint, encode_key, encode_varint};

use crate::Error;

const TYPES: [(i32, DType); 6] = [
    (1, DType::F32),
    (2, DType::F64),
    (3, DType::Int32),
    (7, DType::String),
    (9, DType::Int64),
    (23, DType::UInt64),
];
const CONTENT_FIELD: u32 = 4;

#[derive(Message)]
struct TensorProto {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<ShapeProto>,
    #[prost(bytes = "bytes", tag = "4")]
    content: prost::bytes::Bytes,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    doubles: Vec<f64>,
    #[prost(int32, repeated, tag = "7")]
    ints: Vec<i32>,
    #[prost(int64, repeated, tag = "8")]
    longs: Vec<i64>,
    #[prost(string, repeated, tag = "9")]
    strings: Vec<String>,
    #[prost(string, tag = "10")]
    name: String,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
}

/// Reads a message. Numbers in its `content` are not copied. The name may be empty.
///
/// # Errors
///
/// It fails if the message is damaged, if its type is unknown, and if its values do not fit its
/// shape.
pub fn read_tensor(message: Bytes) -> Result<Entry, Error> {
    read_named(message, None)
}

pub(super) fn read_named(message: Bytes, name: Option<&str>) -> Result<Entry, Error> {
    let proto =
        TensorProto::decode(prost::bytes::Bytes::from_owner(message)).map_err(Error::invalid)?;
    let name = name.unwrap_or(&proto.name);
    let known = TYPES.iter().find(|pair| pair.0 == proto.dtype);
    let &(_, dtype) =
        known.ok_or_else(|| Error::unsupported(format!("its type {} is unknown", proto.dtype)))?;
    let dims = proto.shape.map(|shape| shape.dims).unwrap_or_default();
    let sizes: Result<Vec<usize>, _> = dims.iter().map(|&dim| dim.try_into()).collect();
    let shape = Shape::new(
        sizes.map_err(|_| Error::invalid("its shape has an unknown or negative dimension"))?,
    )?;

    let lists = [
        (DType::F32, proto.floats.len()),
        (DType::F64, proto.doubles.len()),
        (DType::Int32, proto.ints.len()),
        (DType::Int64, proto.longs.len()),
        (DType::String, proto.strings.len()),
    ];
    let mut used = lists.iter().filter(|list| list.1 > 0).peekable();
    let listed = used.peek().is_some();
    if used.any(|list| list.0 != dtype || !proto.content.is_empty()) {
        return Err(Error::invalid(format!(
            "its {dtype} values are given twice, or in the list of another type"
        )));
    }
    Ok(match (dtype, listed) {
        (DType::String, false) => Entry::new(
            name,
            Tensor::from_strings(&shape, &split_strings(&proto.content, shape.count())?)?,
        ),
        (_, false) => Entry::from_bytes(name, dtype, shape, Bytes::new(proto.content))?,
        (DType::F32, true) => Entry::new(name, Tensor::from_values(shape, proto.floats)?),
        (DType::F64, true) => Entry::new(name, Tensor::from_values(shape, proto.doubles)?),
        (DType::Int32, true) => Entry::new(name, Tensor::from_values(shape, proto.ints)?),
        (DType::Int64, true) => Entry::new(name, Tensor::from_values(shape, proto.longs)?),
        (_, true) => Entry::new(name, Tensor::from_strings(shape, &proto.strings)?),
    })
}

/// All the lengths come first, then all the strings.
fn split_strings(mut content: &[u8], count: usize) -> Result<Vec<&[u8]>, Error> {
    let short = || Error::invalid(format!("its content is too short for {count} strings"));
    let lengths: Vec<u64> = (0..count)
        .map(|_| decode_varint(&mut content).map_err(|_| short()))
        .collect::<Result<_, _>>()?;
    lengths
        .iter()
        .map(|&len| content.split_off(..len.try_into().unwrap_or(usize::MAX)).ok_or_else(short))
        .collect()
}

/// A message whose numbers are streamed when it is written.
pub(super) struct Prepared {
    head: Vec<u8>,
    numbers: Option<Entry>,
}

impl Prepared {
    pub(super) fn new(entry: &Entry) -> Result<Self, Error> {
        let widened = matches!(entry.source_dtype(), DType::F16 | DType::Bf16);
        let entry = entry.decoded(if widened { DType::F32 } else { entry.source_dtype() })?;
        let known = TYPES.iter().find(|pair| pair.1 == entry.dtype());
        let &(dtype, _) = known.ok_or_else(|| {
            entry.locate(Error::unsupported(format!("Federated Compute has no {}", entry.dtype())))
        })?;
        let shape =
            Some(ShapeProto { dims: entry.shape().iter().map(|&dim| dim as i64).collect() });
        let mut proto = TensorProto { dtype, shape, ..TensorProto::default() };
        if entry.dtype() == DType::String {
            let tensor = entry.tensor()?;
            let mut content = Vec::new();
            tensor.strings()?.for_each(|string| encode_varint(string.len() as u64, &mut content));
            tensor.strings()?.for_each(|string| content.extend(string));
            proto.content = content.into();
            return Ok(Self { head: proto.encode_to_vec(), numbers: None });
        }
        let mut head = proto.encode_to_vec();
        if entry.stored_bytes() > 0 {
            encode_key(CONTENT_FIELD, WireType::LengthDelimited, &mut head);
            encode_varint(entry.stored_bytes() as u64, &mut head);
        }
        Ok(Self { head, numbers: Some(entry) })
    }

    pub(super) fn len(&self) -> u64 {
        (self.head.len() + self.numbers.as_ref().map_or(0, Entry::stored_bytes)) as u64
    }

    pub(super) fn write(&self, out: &mut impl Write, progress: &dyn Progress) -> Result<(), Error> {
        out.write_all(&self.head)?;
        self.numbers
            .iter()
            .try_for_each(|entry| entry.for_each_piece(progress, |piece| Ok(out.write_all(piece)?)))
    }
}

/// Writes a message, with the values in `content`. f16 and bf16 become f32.
///
/// # Errors
///
/// It fails for a type that Federated Compute lacks, for a layer with a bias, if the checksum does
/// not match, and if writing fails.
pub fn write_tensor(entry: &Entry, mut out: impl Write) -> Result<(), Error> {
    entry.expect_no_bias()?;
    entry.verify_checksum()?;
    Prepared::new(entry)?.write(&mut out, &())?;
    // Messages can be joined, and this field comes last.
    Ok(out.write_all(
        &TensorProto { name: entry.name().into(), ..TensorProto::default() }.encode_to_vec(),
    )?)
}
