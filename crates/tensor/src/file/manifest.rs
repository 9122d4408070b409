//! packmat's own blob: a header, the records that it counts, and a checksum of all that.

use std::collections::{BTreeMap, HashSet};

use packmat_fields::{Record, Text, Visitor};

use crate::{Error, ErrorKind, MAX_METADATA_BYTES};

pub(super) const KEY: &str = "packmat";
/// Generated keys start with this. Names that hold it are never used as keys.
pub(super) const GENERATED: &str = "pm#";
/// Raised only for a change that older readers would misread. Appending a field is not one,
/// but `parse` must then let a record lack that field.
const VERSION: u32 = 1;

pub(super) const DENSE: u32 = 0;
pub(super) const BLOCK_SPARSE: u32 = 1;
pub(super) const SPARSE: u32 = 2;
pub(super) const TRELLIS: u32 = 3;
/// It is added to a layout. A reader that cannot turn the matrix back then does not know the layout.
pub(super) const TRANSPOSED: u32 = 256;

macro_rules! record {
    ($name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),+ $(,)? }) => {
        #[derive(Clone, Default)]
        pub(super) struct $name {
            $($(#[$doc])* pub(super) $field: $type,)+
        }

        impl Record for $name {
            fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
                $(v.field(&mut self.$field)?;)+
                Ok(())
            }
        }
    };
}

record!(Header {
    version: u32,
    tensors: u32,
    metadata: u32,
    files: u32,
    blobs: u32,
    /// Left out if there are none.
    weight_files: Option<u32>,
});

record!(TensorRecord {
    name: Text,
    /// Empty if the tensor takes no bytes, and so has no blob.
    key: String,
    checksum: u32,
    dtype: u32,
    source_dtype: u32,
    shape: Vec<u64>,
    scale: f32,
    layout: u32,
    /// The stored blocks or values of a sparse layout, or the kept columns of a trellis codec.
    kept: u64,
    block_height: u32,
    block_width: u32,
    has_bias: bool,
});

record!(Pair { key: Text, value: Text });

record!(FileRecord { name: Text, key: String, checksum: u32 });

record!(BlobRecord { key: String, checksum: u32 });

record!(WeightFileRecord { path: Text, prefix: Text, metadata: Vec<Pair> });

#[derive(Default)]
pub(super) struct Manifest {
    pub(super) tensors: Vec<TensorRecord>,
    pub(super) metadata: Vec<Pair>,
    pub(super) files: Vec<FileRecord>,
    pub(super) blobs: Vec<BlobRecord>,
    pub(super) weight_files: Vec<WeightFileRecord>,
}

impl Manifest {
    pub(super) fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        fn list(records: &[impl Record], bytes: &mut Vec<u8>) -> Result<(), packmat_fields::Error> {
            records.iter().try_for_each(|record| packmat_fields::write(record, bytes))
        }
        self.check_prefixes()?;
        let header = Header {
            version: VERSION,
            tensors: self.tensors.len() as u32,
            metadata: self.metadata.len() as u32,
            files: self.files.len() as u32,
            blobs: self.blobs.len() as u32,
            weight_files: Some(self.weight_files.len() as u32).filter(|&count| count > 0),
        };
        let mut bytes = Vec::new();
        packmat_fields::write(&header, &mut bytes)?;
        list(&self.tensors, &mut bytes)?;
        list(&self.metadata, &mut bytes)?;
        list(&self.files, &mut bytes)?;
        list(&self.blobs, &mut bytes)?;
        list(&self.weight_files, &mut bytes)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        check_size(&bytes)?;
        Ok(bytes)
    }

    /// Whether `blob` is a manifest, whatever its key is. Of other blobs, this reads only the start.
    pub(super) fn recognizes(blob: &[u8]) -> bool {
        let header = packmat_fields::read::<Header>(blob);
        header.is_ok_and(|header| header.value.version == VERSION) && Self::parse(blob).is_ok()
    }

    pub(super) fn parse(blob: &[u8]) -> Result<Self, Error> {
        fn list<R: Record>(count: u32, bytes: &mut &[u8]) -> Result<Vec<R>, Error> {
            let next = |_| {
                let message = packmat_fields::read(bytes)?;
                *bytes = message.rest;
                // Version 1 has every field, and absent ones would cost memory but no input.
                if message.missing > 0 {
                    Err(Error::invalid("a record of its manifest is cut short"))
                } else {
                    Ok(message.value)
                }
            };
            (0..count).map(next).collect()
        }
        check_size(blob)?;
        let intact = blob
            .split_last_chunk()
            .filter(|&(body, &sum)| crc32fast::hash(body) == u32::from_le_bytes(sum));
        let (body, _) = intact.ok_or_else(|| ErrorKind::Checksum("its list of tensors".into()))?;
        let message = packmat_fields::read::<Header>(body)?;
        let header = message.value;
        let mut rest = message.rest;
        if header.version != VERSION {
            let version = header.version;
            return Err(Error::unsupported(format!(
                "its format version is {version}, not {VERSION}; upgrade packmat"
            )));
        }
        let manifest = Self {
            tensors: list(header.tensors, &mut rest)?,
            metadata: list(header.metadata, &mut rest)?,
            files: list(header.files, &mut rest)?,
            blobs: list(header.blobs, &mut rest)?,
            weight_files: list(header.weight_files.unwrap_or(0), &mut rest)?,
        };
        manifest.check_prefixes()?;
        Ok(manifest)
    }

    fn check_prefixes(&self) -> Result<(), Error> {
        let mut prefixes = HashSet::new();
        if self.weight_files.iter().all(|file| prefixes.insert(&file.prefix.0)) {
            Ok(())
        } else {
            Err(Error::invalid("two of its weight files have the same prefix"))
        }
    }
}

pub(super) fn to_pairs(metadata: &BTreeMap<String, String>) -> Vec<Pair> {
    let pair = |(key, value): (&String, &String)| Pair {
        key: Text(key.clone()),
        value: Text(value.clone()),
    };
    metadata.iter().map(pair).collect()
}

pub(super) fn from_pairs(pairs: Vec<Pair>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|pair| (pair.key.0, pair.value.0)).collect()
}

fn check_size(manifest: &[u8]) -> Result<(), Error> {
    Error::check_limit(
        "the size of the names and metadata",
        manifest.len() as u64,
        MAX_METADATA_BYTES,
    )
}
