//! Seeded operands.

use packmat_tensor::{
    Block, BlockSparse, Buffer, Bytes, DType, Encoding, Entry, Matrix, PackOptions, Store,
    StoreWriter, Tensor, pack,
};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

/// Cycling through this many bytes of weights keeps them out of every cache, as a model's are.
pub const COLD_BYTES: usize = 256 << 20;

/// Normally distributed values.
pub fn gaussian(len: usize, deviation: f32) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(len as u64);
    (0..len).map(|_| deviation * rng.sample::<f32, _>(rand_distr::StandardNormal)).collect()
}

/// Activations in which every 256th channel is 50 times the others, as in real models.
pub fn activations(batch: usize, cols: usize) -> Vec<f32> {
    let mut x = gaussian(batch * cols, 1.0);
    x.chunks_mut(cols).flat_map(|row| row.iter_mut().step_by(256)).for_each(|x| *x *= 50.0);
    x
}

/// A copy that starts on a cache line.
pub fn aligned<T: bytemuck::Pod>(values: &[T]) -> Buffer {
    Buffer::copy_of(bytemuck::cast_slice(values)).unwrap()
}

/// A mapped `.sbs` file with at least `bytes` of copies of one matrix.
pub fn mapped_copies(
    codec: impl Into<Encoding>,
    shape: [usize; 2],
    weights: &[f32],
    bytes: usize,
) -> Store {
    let mut plain = Store::default();
    plain.insert(Entry::new("w", Tensor::from_values(shape, weights.to_vec()).unwrap())).unwrap();
    let mut file = Vec::new();
    pack(&plain, &mut file, &PackOptions::default().tensor("w", codec), &()).unwrap();
    mapped_copies_of(&Store::from_bytes(Bytes::new(file)).unwrap().entries()[0], bytes)
}

/// The same for a matrix that is encoded already.
pub fn mapped_copies_of(entry: &Entry, bytes: usize) -> Store {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.sbs");
    let mut writer = StoreWriter::create(&path).unwrap();
    (0..bytes.div_ceil(entry.stored_bytes()))
        .for_each(|copy| writer.add(&entry.clone().renamed(format!("w{copy}"))).unwrap());
    writer.commit().unwrap();
    Store::open(path).unwrap()
}

/// The rows and columns of Lyra's GRU layer, which keeps a sixteenth of its blocks.
pub const GRU_SHAPE: [usize; 2] = [3072, 1024];

/// A layer of that shape with randomly placed 4×4 blocks. As in Lyra's, every row keeps as many.
pub fn gru_layer(dtype: DType, density: f64) -> BlockSparse {
    let [rows, cols] = GRU_SHAPE;
    let mut rng = SmallRng::seed_from_u64(0);
    let weights = gaussian(rows * cols, 0.5);
    let mut mask = Vec::new();
    let mut kept: Vec<bool> =
        (0..cols / 4).map(|i| (i as f64) < density * (cols / 4) as f64).collect();
    for _ in 0..rows / 4 {
        kept.shuffle(&mut rng);
        mask.extend(kept.repeat(4).into_iter().flat_map(|kept| [kept; 4]));
    }
    let weights = Matrix::new(&weights[..], rows, cols).unwrap();
    let layer = BlockSparse::from_mask(weights, &mask, Block::FourByFour, dtype);
    layer.unwrap().with_bias(&gaussian(rows, 1.0)).unwrap()
}
