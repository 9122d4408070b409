//! What the fuzz targets in `fuzz/` and the mutation tests do with arbitrary bytes: parse them,
//! and use whatever opens. Errors are fine; panics, hangs and huge allocations are not.

use packmat_blobstore::BlobWriter;
use packmat_formats::gemma::{self, ModelConfig, ReadOptions};
use packmat_formats::{edgetpu, fcp, gguf, lyra, npy, safetensors};
use packmat_kernels::{Precision, Product, View};
use packmat_tensor::{BlobStore, Bytes, DType, Entry, PackOptions, Shape, Store, Trellis};

/// Its name, and a function that tells whether the bytes opened.
pub(crate) type Parser = (&'static str, fn(&[u8]) -> bool);

pub(crate) const PARSERS: [Parser; 11] = [
    ("container", container),
    ("fields", fields),
    ("records", records),
    ("config", config),
    ("sparse", sparse),
    ("trellis", trellis),
    ("gguf", gguf),
    ("edgetpu", edgetpu),
    ("checkpoint", checkpoint),
    ("lyra", lyra),
    ("arrays", arrays),
];

/// A file with every kind of tensor.
pub(crate) const EVERY_KIND: &[u8] = include_bytes!("../data/version1.sbs");
/// Sparse tensors may be far larger than their files, and then the work is too.
const SMALL: usize = 1 << 14;

fn use_store(store: Store) {
    let _ = store.verify(&());
    let _ = gemma::to_hugging_face(&store);
    let store = packmat_formats::checkpoint::with_fp8_decoded(&store).unwrap_or(store);
    let small = |dims: &[usize]| dims.iter().map(|&dim| dim.max(1)).product::<usize>() <= SMALL;
    for entry in store.entries().iter().filter(|entry| small(entry.shape())) {
        let _ = entry.to_f32();
        let _ = entry.tensor().map(|tensor| tensor.strings().map(Iterator::count).is_ok());
        for view in [View::Plain, View::Untransposed, View::Expert(1)] {
            Product::of_view(entry, view).into_iter().for_each(use_product);
        }
    }
    if store.entries().iter().all(|entry| small(entry.shape())) {
        let _ = safetensors::write(&store, std::io::sink(), &());
        let _ = packmat_tensor::pack(&store, std::io::sink(), &PackOptions::default(), &());
    }
}

fn use_product(product: Product<'_>) {
    // With short rows, it takes a batch this large until the blocked route rounds.
    const LARGE_BATCH: usize = 96;
    let [rows, cols] = product.shape();
    for &precision in Precision::ALL {
        let many = if precision == Precision::Exact { 16 } else { LARGE_BATCH };
        for batch in [1, 2, many] {
            let mut x = vec![1.0; batch * cols];
            // An outlier, whose weights are read one by one.
            x.iter_mut().skip(cols).take(1).for_each(|x| *x = 1e4);
            product.precision(precision).apply(&x, &mut vec![0.0; batch * rows]).unwrap();
        }
    }
}

fn container(bytes: &[u8]) -> bool {
    let file = Bytes::new(bytes.to_vec());
    let mut options = ReadOptions::default();
    let shapes = [("linear_w_0", [8, 256]), ("gating_ein_10", [7, 143])];
    options.shapes = shapes.map(|(name, dims)| (name.into(), Shape::new(dims).unwrap())).into();
    gemma::read(file.clone(), &ReadOptions::default())
        .or_else(|_| gemma::read(file, &options))
        .map(use_store)
        .is_ok()
}

fn fields(bytes: &[u8]) -> bool {
    #[derive(Clone, Debug, Default, PartialEq)]
    struct Nested(
        u64,
        Vec<gemma::LayerConfig>,
        Vec<Vec<String>>,
        packmat_fields::Text,
        Option<f32>,
    );
    impl packmat_fields::Record for Nested {
        fn visit(
            &mut self,
            v: &mut impl packmat_fields::Visitor,
        ) -> Result<(), packmat_fields::Error> {
            v.field(&mut self.0)?;
            v.field(&mut self.1)?;
            v.field(&mut self.2)?;
            v.field(&mut self.3)?;
            v.field(&mut self.4)
        }
    }
    let Ok(message) = packmat_fields::read::<Nested>(bytes) else { return false };
    let mut again = Vec::new();
    packmat_fields::write(&message.value, &mut again).unwrap();
    assert_eq!(packmat_fields::read::<Nested>(&again).unwrap().value, message.value);
    true
}

/// Opens [`EVERY_KIND`] with one blob replaced.
fn with_blob(key: &str, bytes: &[u8]) -> bool {
    let mut writer = BlobWriter::new(Vec::new()).unwrap();
    for (own_key, blob) in BlobStore::new(Bytes::new(EVERY_KIND)).unwrap().iter() {
        let _ = writer.add(own_key, if own_key.to_string() == key { bytes } else { blob });
    }
    Store::from_bytes(Bytes::new(writer.finish().unwrap())).map(use_store).is_ok()
}

/// With a matching checksum, or almost nothing would get past it.
fn records(bytes: &[u8]) -> bool {
    with_blob("packmat", &[bytes, &crc32fast::hash(bytes).to_le_bytes()].concat())
}

pub(crate) const SPARSE_KEYS: [&str; 5] =
    ["blocks.f32", "blocks.bf16", "singles.fixed", "sparse", "strings"];

fn sparse(bytes: &[u8]) -> bool {
    bytes.split_first().is_some_and(|(&which, blob)| {
        with_blob(SPARSE_KEYS[usize::from(which) % SPARSE_KEYS.len()], blob)
    })
}

/// Five bytes give the width, the rows, the kept columns and the columns.
fn trellis(bytes: &[u8]) -> bool {
    let &[width, rows, kept, low, high, ref blob @ ..] = bytes else { return false };
    let codec = Trellis::ALL[usize::from(width) % Trellis::ALL.len()];
    let shape = Shape::new([rows.into(), u16::from_le_bytes([low, high]).into()]).unwrap();
    Entry::from_trellis("w", codec, shape, kept.into(), Bytes::new(blob.to_vec()))
        .and_then(|entry| Store::default().with_entries([entry]))
        .map(use_store)
        .is_ok()
}

fn gguf(bytes: &[u8]) -> bool {
    let Ok(store) = gguf::read(Bytes::new(bytes.to_vec())) else { return false };
    let metadata = gguf::Metadata::of(&store).unwrap().unwrap();
    assert!(metadata.keys().all(|key| metadata.get(key).is_some()));
    let checkpoint = gguf::to_hugging_face(&store);
    for source in checkpoint.iter().chain([&store]) {
        let mut file = Vec::new();
        let write = |converted: packmat_formats::Conversion| {
            gguf::pack(&converted.store, &mut file, &converted.options, &())
        };
        if gguf::convert(source, &PackOptions::default()).and_then(write).is_ok() {
            gguf::read(Bytes::new(file)).unwrap();
        }
    }
    use_store(store);
    true
}

fn config(bytes: &[u8]) -> bool {
    let Ok(config) =
        ModelConfig::from_bytes(bytes).or_else(|_| ModelConfig::from_hugging_face(bytes))
    else {
        return false;
    };
    let mut store = Store::default();
    let _ = config.to_hugging_face();
    store.insert_blob(
        packmat_tensor::Key::new("config").unwrap(),
        Bytes::new(config.to_bytes().unwrap()),
    );
    assert!(gemma::convert(&store, &PackOptions::default()).is_err());
    true
}

fn edgetpu(bytes: &[u8]) -> bool {
    let Ok(operators) = edgetpu::read(bytes) else { return false };
    let layers =
        operators.iter().flat_map(|operator| operator.inputs.iter().chain(&operator.outputs));
    for layer in layers.filter(|layer| layer.layout().padded_bytes() <= SMALL).take(16) {
        let padded = vec![1; layer.layout().padded_bytes()];
        layer.prepare_input(layer.to_tensor(&padded).unwrap().bytes()).unwrap();
        layer.dequantize(&padded).unwrap();
    }
    true
}

fn checkpoint(bytes: &[u8]) -> bool {
    let file = Bytes::new(bytes.to_vec());
    let Ok(store) = fcp::read_checkpoint(file.clone())
        .or_else(|_| Store::default().with_entries([fcp::read_tensor(file)?]))
    else {
        return false;
    };
    let _ = fcp::write_checkpoint(&store, std::io::sink(), &());
    use_store(store);
    true
}

/// Two bytes give the lengths of the bias and the mask; the weights are the rest.
fn lyra(bytes: &[u8]) -> bool {
    let [bias_len, mask_len, rest @ ..] = bytes else { return false };
    let (bias, rest) = rest.split_at(rest.len().min(usize::from(*bias_len)));
    let (mask, weights) = rest.split_at(rest.len().min(usize::from(*mask_len)));
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in [("bias.raw", bias), ("mask.raw.gz", mask), ("weights.raw", weights)] {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let _ = lyra::read_layer(&folder, "", DType::Fixed16(packmat_tensor::Fixed::new(3).unwrap()));
    packmat_formats::open(&folder, &Default::default()).map(use_store).is_ok()
}

fn arrays(bytes: &[u8]) -> bool {
    let file = Bytes::new(bytes.to_vec());
    safetensors::read(file.clone())
        .or_else(|_| Store::default().with_entries([npy::read("x", file)?]))
        .map(use_store)
        .is_ok()
}
