//! Reading `.sbs` files whose keys have type prefixes.

use std::collections::{BTreeMap, HashMap};

use packmat_tensor::{BlobStore, Bytes, Codec, DType, Entry, Key, Shape, Store, toc};

use super::stock::{SCALED_TENSORS, STOCK, Stock};
use super::tensors::stacked_shapes;
use super::{CONFIG_KEY, Model, ModelConfig, NuqLayout};
use crate::Error;

const SCALES_KEY: &str = "Fscales";

/// What a file without a table of contents does not say.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The model whose stock config gives the shapes. By default it is recognised from the blobs.
    pub model: Option<Model>,
    /// Shapes by tensor name, without the prefix. They take precedence over any model's.
    pub shapes: BTreeMap<String, Shape>,
    /// The layout of NUQ streams. By default it is recognised from their sizes and tables.
    pub nuq_layout: Option<NuqLayout>,
}

/// Opens an `.sbs` file of packmat or of any gemma.cpp. Names lose their type prefix.
///
/// # Errors
///
/// It fails if the file is damaged. If the file leaves open what `options` does not say, the error
/// is [`Ambiguous`](crate::ErrorKind::Ambiguous).
pub fn read(file: Bytes, options: &ReadOptions) -> Result<Store, Error> {
    let container = BlobStore::new(file)?;
    if let Some(store) = Store::from_blobs(&container)? {
        return Ok(store);
    }
    let mut store = Store::default();
    container.iter().for_each(|(key, blob)| store.insert_blob(key, blob.clone()));
    match container.get(toc::KEY) {
        Some(rows) => read_listed(&container, &toc::read(&rows)?, &mut store)?,
        None => read_unlisted(&container, options, &mut store)?,
    }
    Ok(store)
}

fn read_listed(container: &BlobStore, rows: &[toc::Row], store: &mut Store) -> Result<(), Error> {
    store.remove_blob(toc::KEY);
    let flat_config = ModelConfig::of(store)?.is_some_and(|config| config.flat_vision);
    for row in rows {
        let name = row.unprefixed().unwrap_or(&row.key);
        let blob = container
            .get(&row.key)
            .ok_or_else(|| Error::invalid("its blob is missing").in_tensor(name))?;
        let shape = Shape::new(&row.shape)?;
        let old = flat_config || !NuqLayout::Interleaved.fits(blob.len(), shape.count());
        let entry = match row.dtype {
            DType::Nuq if old => {
                NuqLayout::TablesFirst.entry(name, shape, blob)?.with_scale(row.scale)?
            }
            _ => row.entry(name, blob)?,
        };
        store.insert(entry)?;
        store.remove_blob(&row.key);
    }
    Ok(())
}

struct Unlisted {
    key: Key,
    name: String,
    codec: Codec,
    blob: Bytes,
}

impl Unlisted {
    fn has_size_for(&self, count: usize) -> bool {
        self.codec.stream_bytes(count) == self.blob.len()
            || self.codec == Codec::Nuq && NuqLayout::TablesFirst.fits(self.blob.len(), count)
    }
}

fn read_unlisted(
    container: &BlobStore,
    options: &ReadOptions,
    store: &mut Store,
) -> Result<(), Error> {
    let prefixed = |(key, blob): (Key, &Bytes)| {
        let text = key.to_string();
        let (name, codec) = toc::PREFIXES
            .iter()
            .find_map(|&(prefix, codec)| Some((text.strip_prefix(prefix)?, codec)))?;
        (text != SCALES_KEY).then(|| Unlisted { key, name: name.into(), codec, blob: blob.clone() })
    };
    let tensors: Vec<Unlisted> = container.iter().filter_map(prefixed).collect();
    let stock = match options.model {
        Some(model) => Some(
            model
                .stock()
                .ok_or_else(|| Error::unsupported(format!("{model:?} has no stock config")))?,
        ),
        None if tensors.is_empty() || !options.shapes.is_empty() => None,
        None => Some(recognize(&tensors)?),
    };
    let stock_shapes = stock.map(stacked_shapes).unwrap_or_default();
    let scales = read_scales(container, &tensors)?;

    for tensor @ Unlisted { key, name, codec, blob } in &tensors {
        let shape =
            match (options.shapes.get(name), stock_shapes.get(name), DType::from(*codec).bits()) {
                (Some(shape), ..) => shape.clone(),
                (None, Some(dims), _) => Shape::new(dims)?,
                // Such as a vision tower's: the values are certain, though their shape is not.
                (None, None, Some(bits)) => Shape::new([blob.len() * 8 / bits])?,
                (None, None, None) => {
                    return Err(Error::unsupported(format!(
                        "its shape is unknown, and {codec} does not tell its length"
                    ))
                    .in_tensor(name));
                }
            };
        if !tensor.has_size_for(shape.count()) {
            let message = format!(
                "{} bytes of {codec} do not fit the shape {shape}; is it another model?",
                blob.len()
            );
            return Err(Error::invalid(message).in_tensor(name));
        }
        let entry = if *codec == Codec::Nuq {
            let layout =
                options.nuq_layout.map_or_else(|| NuqLayout::recognize(blob, shape.count()), Ok);
            layout.map_err(|error| error.in_tensor(name))?.entry(name, shape, blob.clone())?
        } else {
            Entry::from_bytes(name, (*codec).into(), shape, blob.clone())?
        };
        store.insert(entry.with_scale(scales.get(name.as_str()).copied().unwrap_or(1.0))?)?;
        store.remove_blob(*key);
    }
    store.remove_blob(SCALES_KEY);
    if let Some(stock) = stock.filter(|_| container.get(CONFIG_KEY).is_none()) {
        store.insert_blob(Key::new(CONFIG_KEY)?, Bytes::new(stock.config().to_bytes()?));
    }
    Ok(())
}

/// The one stock model whose tensors are all there in the right sizes, with no layer to spare.
fn recognize(tensors: &[Unlisted]) -> Result<&'static Stock, Error> {
    let by_name: HashMap<&str, &Unlisted> =
        tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let matches = |stock: &&Stock| {
        let present = |(name, dims): (&String, &Vec<usize>)| {
            by_name
                .get(name.as_str())
                .is_some_and(|tensor| tensor.has_size_for(dims.iter().product()))
        };
        stacked_shapes(stock).iter().all(present)
            && !by_name.contains_key(format!("linear_w_{}", stock.sizes.layers).as_str())
    };
    match STOCK.iter().filter(matches).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => {
            let names = STOCK.iter().map(Stock::flag).collect::<Vec<_>>().join(", ");
            let message = format!(
                "it has no table of contents, and its tensors match no one stock model, so the model must be named ({names})"
            );
            Err(Error::for_want_of("model", message))
        }
    }
}

fn read_scales<'a>(
    container: &BlobStore,
    tensors: &'a [Unlisted],
) -> Result<HashMap<&'a str, f32>, Error> {
    let Some(blob) = container.get(SCALES_KEY) else { return Ok(HashMap::new()) };
    let place = |tensor: &'a Unlisted| {
        let (base, layer) = tensor.name.rsplit_once('_')?;
        Some((
            layer.parse::<u32>().ok()?,
            SCALED_TENSORS.iter().position(|&scaled| scaled == base)?,
            tensor.name.as_str(),
        ))
    };
    let mut scaled: Vec<_> = tensors.iter().filter_map(place).collect();
    scaled.sort_unstable();
    if blob.len() != 4 * scaled.len() {
        return Err(Error::invalid(format!(
            "its {} bytes of scales do not match its {} scaled tensors",
            blob.len(),
            scaled.len()
        )));
    }
    Ok(scaled
        .into_iter()
        .zip(blob.as_chunks().0)
        .map(|((.., name), &scale)| (name, f32::from_le_bytes(scale)))
        .collect())
}
