//! The two arrangements of a NUQ stream, which have the same type number and often the same size.

use std::str::FromStr;

use packmat_tensor::{Bytes, Codec, DType, Entry, Shape, Stream, Target};

use crate::Error;

const GROUP: usize = 256;
const TABLE_BYTES: usize = 16;
const GROUP_BYTES: usize = TABLE_BYTES + GROUP / 2;

/// Where a NUQ stream keeps its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NuqLayout {
    /// `interleaved`: each before its group, as from gemma.cpp 0.1.3 on, and in packmat.
    Interleaved,
    /// `tables-first`: all before the first index.
    TablesFirst,
}

impl FromStr for NuqLayout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "interleaved" => Ok(Self::Interleaved),
            "tables-first" => Ok(Self::TablesFirst),
            _ => Err(Error::invalid(format!(
                "unknown NUQ layout {name:?}; the layouts are interleaved and tables-first"
            ))),
        }
    }
}

fn indices_start(count: usize) -> usize {
    (count.div_ceil(GROUP) * TABLE_BYTES).next_multiple_of(64)
}

impl NuqLayout {
    /// Whether a blob of this size can hold `count` values. Some old writers gave each a byte.
    pub(super) fn fits(self, bytes: usize, count: usize) -> bool {
        let tables_first = indices_start(count) + count.div_ceil(2);
        match self {
            Self::Interleaved => bytes == Codec::Nuq.stream_bytes(count),
            Self::TablesFirst => bytes == tables_first || bytes == count && count >= tables_first,
        }
    }

    /// Decides by the size if that tells, and else by where the tables make sense.
    pub(super) fn recognize(blob: &[u8], count: usize) -> Result<Self, Error> {
        let sorted = |layout: &Self| {
            let step = if *layout == Self::Interleaved { GROUP_BYTES } else { TABLE_BYTES };
            (0..count.div_ceil(GROUP)).all(|group| is_table(&blob[group * step..][..TABLE_BYTES]))
        };
        let mut layouts = vec![Self::Interleaved, Self::TablesFirst];
        layouts.retain(|layout| layout.fits(blob.len(), count));
        if layouts.len() == 2 {
            layouts.retain(sorted);
            if layouts.len() != 1 {
                let message = "its NUQ layout cannot be told, and must be named: it is tables-first up to gemma.cpp 0.1.2, and interleaved after that";
                return Err(Error::for_want_of("nuq_layout", message));
            }
        }
        // If none fits, reading reports the sizes.
        Ok(layouts.pop().unwrap_or(Self::Interleaved))
    }

    /// The tensor with its tables interleaved. Old streams are rearranged on demand.
    pub(super) fn entry(self, name: &str, shape: Shape, blob: Bytes) -> Result<Entry, Error> {
        let count = shape.count();
        if self == Self::Interleaved {
            return Entry::from_bytes(name, DType::Nuq, shape, blob);
        }
        if !self.fits(blob.len(), count) {
            let cause = "an old Python exporter of gemma.cpp encoded only the start of such tensors; export the model again";
            return Err(Error::invalid(format!(
                "{} bytes are too short for {count} NUQ values: {cause}",
                blob.len()
            ))
            .in_tensor(name));
        }
        Entry::computed(name, DType::Nuq, shape, move |start, out| {
            for (group, out) in (start / GROUP..).zip(out.chunks_mut(GROUP_BYTES)) {
                let (table, indices) = out.split_at_mut(TABLE_BYTES.min(out.len()));
                table.copy_from_slice(&blob[group * TABLE_BYTES..][..table.len()]);
                indices.copy_from_slice(
                    &blob[indices_start(count) + group * GROUP / 2..][..indices.len()],
                );
            }
            Ok(())
        })
    }
}

/// gemma.cpp's tables are some unused zeros and then rising values, which indices almost never are.
fn is_table(bytes: &[u8]) -> bool {
    let used = &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..];
    let mut centres = [0.0; TABLE_BYTES];
    let centres = &mut centres[..used.len()];
    Stream::new(Codec::Sfp, used, used.len())
        .and_then(|table| table.decode(Target::default(), centres))
        .is_ok()
        && centres.is_sorted()
}
