//! Opening an `.sbs` file.

use std::collections::HashMap;

use super::manifest::{self, Manifest, TensorRecord};
use super::toc;
use crate::model::store::Attachment;
use crate::{
    BlobStore, Block, BlockSparse, Bytes, DType, Entry, Error, ErrorKind, Key, Shape, SparseTensor,
    Store, Tensor, WeightFile,
};

impl Store {
    /// Maps an `.sbs` file. It checks the structure and the metadata, and touches no weights.
    ///
    /// Nothing may write to the file while it is mapped, neither another process nor this one:
    /// the values would change, and truncating it kills this process. To rule that out, pass
    /// [`Bytes::read`] to [`from_bytes`](Self::from_bytes). Other formats, and files of gemma.cpp
    /// 0.1.4 and before, need `packmat_formats::open`.
    ///
    /// # Errors
    ///
    /// It fails if the file cannot be mapped, or as [`from_bytes`](Self::from_bytes) does.
    #[cfg(feature = "files")]
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        let store = Bytes::map(&path).map_err(Error::from).and_then(Self::from_bytes);
        Ok(store.map_err(|error| error.in_file(&path))?.located(path))
    }

    /// Opens an `.sbs` file that is in memory. If its address is no multiple of 8, it is copied first;
    /// [`include_aligned!`](crate::include_aligned) embeds a file so that it is not.
    ///
    /// # Errors
    ///
    /// It fails if the file is no `.sbs` file with a current table of contents, is truncated or
    /// damaged, is past a limit, or has a later format version.
    pub fn from_bytes(file: Bytes) -> Result<Self, Error> {
        Self::from_blobs(&BlobStore::new(file)?)?.ok_or_else(|| {
            Error::unsupported("it has no current table of contents; if an older gemma.cpp wrote it, open it with packmat-formats")
        })
    }

    /// Opens a container, or gives `None` if neither packmat nor a current gemma.cpp wrote it.
    #[doc(hidden)]
    pub fn from_blobs(container: &BlobStore) -> Result<Option<Self>, Error> {
        let mut blobs =
            Unclaimed(container.iter().map(|(key, blob)| (key, blob.clone())).collect());
        let mut store = Self::default();
        if let Ok(manifest) = blobs.claim(manifest::KEY) {
            read_manifest(Manifest::parse(&manifest)?, &mut blobs, &mut store)?;
        } else if is_written_by_packmat(container) {
            return Err(Error::invalid(
                "packmat wrote it, but its list of tensors is gone: the file is damaged",
            ));
        } else {
            let Ok(toc) = blobs.claim(toc::KEY) else { return Ok(None) };
            let rows = toc::read(&toc)?;
            if rows.iter().any(|row| row.unprefixed().is_some()) {
                return Ok(None);
            }
            for row in rows {
                let blob = blobs.claim(&row.key)?;
                store.insert(row.entry(&row.key, blob)?)?;
            }
        }
        blobs.0.into_iter().for_each(|(key, blob)| store.insert_blob(key, blob));
        Ok(Some(store.with_inputs_first_marked(|_| None)))
    }
}

/// For a file without the manifest's key. If that is damaged, the manifest is still the last blob.
fn is_written_by_packmat(container: &BlobStore) -> bool {
    container.iter().any(|(key, _)| key.as_ref().starts_with(manifest::GENERATED.as_bytes()))
        || container.iter().last().is_some_and(|(_, blob)| Manifest::recognizes(blob))
}

/// Each blob is given out once, so that a small file cannot pose as a huge model.
struct Unclaimed(HashMap<Key, Bytes>);

impl Unclaimed {
    fn claim(&mut self, key: &str) -> Result<Bytes, Error> {
        if key.is_empty() {
            return Ok(Bytes::new([]));
        }
        let blob = self.0.remove(&Key::new(key)?);
        blob.ok_or_else(|| {
            Error::invalid(format!("the blob {key:?} is missing: the file is damaged"))
        })
    }
}

fn read_manifest(
    manifest: Manifest,
    blobs: &mut Unclaimed,
    store: &mut Store,
) -> Result<(), Error> {
    store.has_checksums = true;
    for record in manifest.tensors {
        let entry = blobs.claim(&record.key).and_then(|blob| read_entry(&record, blob));
        store.insert(Entry {
            checksum: Some(record.checksum),
            ..entry.map_err(|error| error.in_tensor(&record.name.0))?
        })?;
    }
    *store.metadata_mut() = manifest::from_pairs(manifest.metadata);
    store.weight_files_mut().extend(manifest.weight_files.into_iter().map(|file| WeightFile {
        path: file.path.0,
        prefix: file.prefix.0,
        metadata: manifest::from_pairs(file.metadata),
    }));
    for file in manifest.files {
        store.files.insert(
            file.name.0,
            Attachment { bytes: blobs.claim(&file.key)?, checksum: Some(file.checksum) },
        );
    }
    for record in manifest.blobs {
        let bytes = blobs.claim(&record.key)?;
        if record.key != toc::KEY {
            store.blobs.insert(
                Key::new(&record.key)?,
                Attachment { bytes, checksum: Some(record.checksum) },
            );
        } else if crc32fast::hash(&bytes) != record.checksum {
            return Err(ErrorKind::Checksum("its toc".into()).into());
        }
    }
    Ok(())
}

fn read_entry(record: &TensorRecord, blob: Bytes) -> Result<Entry, Error> {
    let to_usize = |number: u64| number.try_into().unwrap_or(usize::MAX);
    let shape = Shape::new(record.shape.iter().copied().map(to_usize).collect::<Vec<_>>())?;
    let name = &record.name.0;
    let unknown = |what: String| Ok(Entry::unknown(name, shape.clone(), blob.clone(), what));
    let Some(dtype) = DType::from_number(record.dtype) else {
        return unknown(format!("type {}", record.dtype));
    };
    let Some(source_dtype) = DType::from_number(record.source_dtype) else {
        return unknown(format!("source type {}", record.source_dtype));
    };
    let is_transposed = record.layout & manifest::TRANSPOSED != 0;
    let entry = match record.layout & !manifest::TRANSPOSED {
        manifest::DENSE => Entry::from_bytes(name, dtype, shape, blob)?,
        manifest::BLOCK_SPARSE => {
            let block = match (record.block_height, record.block_width) {
                (1, 1) => Block::OneByOne,
                (4, 4) => Block::FourByFour,
                (height, width) => return unknown(format!("block shape {height}x{width}")),
            };
            let blocks =
                record.kept.try_into().map_err(|_| Error::invalid("it has too many blocks"))?;
            Entry::from_block_sparse(
                name,
                BlockSparse::from_blob(&blob, shape, dtype, block, blocks, record.has_bias)?,
            )
        }
        manifest::SPARSE => {
            let kept = to_usize(record.kept);
            let part = |range| {
                blob.slice(range)
                    .ok_or_else(|| Error::invalid("it has fewer indices than it declares"))
            };
            let indices = Tensor::new(DType::UInt64, [kept], part(0..kept.saturating_mul(8))?)?;
            let values = Tensor::new(dtype, [kept], part(8 * kept..blob.len())?)?;
            Entry::from_sparse(name, SparseTensor::new(shape, indices, values)?)
        }
        manifest::TRELLIS => {
            let DType::Trellis(codec) = dtype else {
                return Err(Error::invalid(format!(
                    "it is trellis-coded, but its type is {dtype}"
                )));
            };
            Entry::from_trellis(name, codec, shape, to_usize(record.kept), blob)?
        }
        _ => return unknown(format!("layout {}", record.layout)),
    };
    let entry = if is_transposed { entry.marked_as_transposed()? } else { entry };
    entry.with_scale(record.scale)?.with_source_dtype(source_dtype)
}
