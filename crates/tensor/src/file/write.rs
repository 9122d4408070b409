//! Writing an `.sbs` file, tensor by tensor.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use packmat_blobstore::BlobWriter;
use packmat_fields::Text;

use super::encode::{Flat, FlatEncoder};
use super::form::Form;
use super::manifest::{self, BlobRecord, FileRecord, Manifest, TensorRecord, WeightFileRecord};
use super::toc;
use crate::model::store::check_name;
use crate::{AtomicFile, Codec, Distortion, Entry, Error, Key, Progress, Store};

/// gemma.cpp gives these keys a meaning of their own.
const RESERVED: [&str; 4] = [toc::KEY, "config", "tokenizer", manifest::KEY];

/// Writes tensors as they come, holding only a piece of one in memory.
///
/// After an error in the middle of a tensor the writer refuses to go on, so a file is never
/// finished with a part missing.
///
/// ```
/// use packmat_tensor::{Bytes, Codec, DType, Entry, Store, StoreWriter, Tensor};
///
/// let mut writer = StoreWriter::new(Vec::new(), &())?;
/// writer.encode(&Entry::new("up", Tensor::from_values([2, 64], vec![0.5f32; 128])?), Codec::I8)?;
/// let model = Store::from_bytes(Bytes::new(writer.finish()?))?;
/// assert_eq!(model.get("up")?.dtype(), DType::I8);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
pub struct StoreWriter<'a, W = AtomicFile> {
    blobs: BlobWriter<W>,
    manifest: Manifest,
    toc: Vec<u8>,
    names: HashSet<Arc<str>>,
    generated_keys: usize,
    progress: &'a dyn Progress,
    inside_a_blob: bool,
}

impl StoreWriter<'_> {
    /// Starts a file that replaces `path` on [`commit`](Self::commit), and not before.
    ///
    /// # Errors
    ///
    /// It fails if no file can be made beside `path`.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(AtomicFile::create(&path).map_err(|error| Error::from(error).in_file(path))?, &())
    }

    /// Finishes the file and puts it in place.
    ///
    /// # Errors
    ///
    /// It fails as [`finish`](Self::finish) does, or if the file cannot be put in place.
    pub fn commit(self) -> Result<(), Error> {
        let path = self.blobs.get_ref().destination().to_owned();
        self.finish().and_then(|file| Ok(file.commit()?)).map_err(|error| error.in_file(path))
    }
}

impl<'a, W: Write> StoreWriter<'a, W> {
    /// Starts a file on any stream.
    ///
    /// # Errors
    ///
    /// It fails if the stream does.
    pub fn new(out: W, progress: &'a dyn Progress) -> Result<Self, Error> {
        let blobs = BlobWriter::new(out)?;
        let manifest = Manifest::default();
        let names = HashSet::new();
        Ok(Self {
            blobs,
            manifest,
            toc: Vec::new(),
            names,
            generated_keys: 0,
            progress,
            inside_a_blob: false,
        })
    }

    /// Writes a tensor as it is.
    ///
    /// # Errors
    ///
    /// It fails if the name is taken or too long, if the values are unknown or damaged, if the
    /// stream fails, or if the progress asks to stop.
    pub fn add(&mut self, entry: &Entry) -> Result<(), Error> {
        entry.expect_known()?;
        let progress = self.progress;
        self.tensor(entry, Form::of(entry), |write| entry.for_each_piece(progress, write))
    }

    /// Writes a tensor of real numbers densely with `codec`, in the caller's rayon pool, and
    /// tells what that lost.
    ///
    /// # Errors
    ///
    /// It fails as [`add`](Self::add) does, if the tensor holds no real numbers or has a bias, or
    /// if the codec cannot hold a value.
    pub fn encode(&mut self, entry: &Entry, codec: Codec) -> Result<Distortion, Error> {
        self.encode_with(FlatEncoder::new(entry, Flat::Stream(codec), None, None)?)
    }

    pub(crate) fn encode_with(&mut self, encoder: FlatEncoder<'_>) -> Result<Distortion, Error> {
        let entry = encoder.entry;
        let progress = self.progress;
        self.tensor(entry, encoder.form(), |write| encoder.run(progress, write))
    }

    /// Writes all of `store` but its tensors: metadata, side files, the list of weight files and
    /// foreign blobs.
    ///
    /// # Errors
    ///
    /// It fails if one of them is damaged, if a blob is empty or its key is taken, or if the stream
    /// fails.
    pub fn add_attachments(&mut self, store: &Store) -> Result<(), Error> {
        check_foreign_blobs(store)?;
        self.manifest.metadata.extend(manifest::to_pairs(store.metadata()));
        self.manifest.weight_files.extend(store.weight_files().iter().map(|file| {
            WeightFileRecord {
                path: Text(file.path.clone()),
                prefix: Text(file.prefix.clone()),
                metadata: manifest::to_pairs(&file.metadata),
            }
        }));
        for (name, _) in store.files() {
            check_name(name)?;
            let bytes = store.file(name)?.unwrap_or_else(|| crate::Bytes::new([]));
            let key = if bytes.is_empty() { String::new() } else { self.generate_key() };
            let ((), checksum) = self.blob(&key, |write| write(&bytes))?;
            self.manifest.files.push(FileRecord { name: Text(name.into()), key, checksum });
        }
        for (key, _) in store.blobs() {
            if let Some(bytes) = store.blob(key)? {
                self.listed_blob(key.to_string(), &bytes)?;
            }
        }
        Ok(())
    }

    /// Writes the lists of tensors and gives back the stream. A file from
    /// [`create`](StoreWriter::create) needs [`commit`](StoreWriter::commit) instead, or it is discarded.
    ///
    /// # Errors
    ///
    /// It fails if the stream does, if an earlier error left a tensor incomplete, or if the names
    /// and metadata are past their limit.
    pub fn finish(mut self) -> Result<W, Error> {
        let toc = std::mem::take(&mut self.toc);
        self.listed_blob(toc::KEY.into(), &toc)?;
        // With very many tensors, the manifest needs the room that these two take.
        drop(toc);
        self.names = HashSet::new();
        let manifest = std::mem::take(&mut self.manifest).to_bytes()?;
        self.blob(manifest::KEY, |write| write(&manifest))?;
        Ok(self.blobs.finish()?)
    }

    /// Writes a tensor with the name, the shape and the source type of `entry`, whose bytes `fill` gives.
    pub(crate) fn tensor<T>(
        &mut self,
        entry: &Entry,
        form: Form,
        fill: impl FnOnce(Sink<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        check_name(&entry.name)?;
        if !self.names.insert(entry.name.clone()) {
            return Err(entry.locate(Error::invalid("two tensors have this name")));
        }
        let key = match form.bytes {
            0 => String::new(),
            _ if serves_as_key(&entry.name) => entry.name.to_string(),
            _ => self.generate_key(),
        };
        let (result, checksum) = self.blob(&key, fill)?;
        // The `toc` cannot say that a matrix is transposed.
        if form.layout == manifest::DENSE && !entry.is_transposed() {
            toc::append(&mut self.toc, &key, &entry.shape, form.dtype, form.scale)?;
        }
        self.manifest.tensors.push(TensorRecord {
            name: Text(entry.name.to_string()),
            key,
            checksum,
            dtype: form.dtype.number(),
            source_dtype: entry.source_dtype.number(),
            shape: entry.shape.iter().map(|&dim| dim as u64).collect(),
            scale: form.scale,
            layout: form.layout | if entry.is_transposed() { manifest::TRANSPOSED } else { 0 },
            kept: form.kept as u64,
            block_height: form.block_side as u32,
            block_width: form.block_side as u32,
            has_bias: form.has_bias,
        });
        Ok(result)
    }

    fn listed_blob(&mut self, key: String, bytes: &[u8]) -> Result<(), Error> {
        if !bytes.is_empty() {
            let ((), checksum) = self.blob(&key, |write| write(bytes))?;
            self.manifest.blobs.push(BlobRecord { key, checksum });
        }
        Ok(())
    }

    /// Writes a blob, unless the key is empty, and gives its checksum.
    fn blob<T>(
        &mut self,
        key: &str,
        fill: impl FnOnce(Sink<'_>) -> Result<T, Error>,
    ) -> Result<(T, u32), Error> {
        if std::mem::replace(&mut self.inside_a_blob, true) {
            return Err(Error::invalid("an earlier error left the file incomplete"));
        }
        if !key.is_empty() {
            self.blobs.start(Key::new(key)?)?;
        }
        let mut hasher = crc32fast::Hasher::new();
        let result = fill(&mut |piece| {
            hasher.update(piece);
            Ok(if piece.is_empty() { Ok(()) } else { self.blobs.append(piece) }?)
        })?;
        self.inside_a_blob = false;
        Ok((result, hasher.finalize()))
    }

    fn generate_key(&mut self) -> String {
        self.generated_keys += 1;
        format!("{}{}", manifest::GENERATED, self.generated_keys)
    }
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

/// Refuses the blobs of other programs that an `.sbs` file of ours cannot list.
pub(crate) fn check_foreign_blobs(store: &Store) -> Result<(), Error> {
    for (key, len) in store.blobs() {
        let name = key.to_string();
        let fault = match () {
            () if len == 0 => "it is empty",
            () if !name.is_ascii() => "its key is not ASCII",
            () if [toc::KEY, manifest::KEY].contains(&name.as_str())
                || name.starts_with(manifest::GENERATED) =>
            {
                "its key is one of packmat's own"
            }
            () if serves_as_key(&name) && store.get(&name).is_ok() => "a tensor has the same name",
            () => continue,
        };
        return Err(
            store.locate(Error::unsupported(format!("the blob {key:?} cannot be stored: {fault}")))
        );
    }
    Ok(())
}

/// Whether gemma.cpp would take `name` for just a name: not for a type prefix, one of its own
/// blobs, or a layer number so high that it aborts.
fn serves_as_key(name: &str) -> bool {
    let layer = name.rsplit_once('_').and_then(|(_, suffix)| suffix.parse::<u64>().ok());
    (1..=16).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#')
        && !name.starts_with(toc::PREFIXES.map(|(prefix, _)| prefix))
        && !RESERVED.contains(&name)
        && layer.is_none_or(|layer| layer < 999)
}
