//! Seeded operands.

use packmat_tensor::{
    Block, BlockSparse, Buffer, Codec, DType, Density, Entry, Matrix, Store, StoreWriter, Tensor,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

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
pub fn mapped_copies(codec: Codec, shape: [usize; 2], weights: &[f32], bytes: usize) -> Store {
    let (folder, entry) = (
        tempfile::tempdir().unwrap(),
        Entry::new("", Tensor::encode(codec, shape, weights).unwrap()),
    );
    let path = folder.path().join("weights.sbs");
    let mut writer = StoreWriter::create(&path).unwrap();
    (0..bytes.div_ceil(entry.stored_bytes()))
        .for_each(|copy| writer.add(&entry.clone().renamed(format!("w{copy}"))).unwrap());
    writer.commit().unwrap();
    Store::open(path).unwrap()
}

/// The rows and columns of Lyra's GRU layer, which keeps a sixteenth of its blocks.
pub const GRU_SHAPE: [usize; 2] = [3072, 1024];

/// A layer of that shape with randomly placed 4×4 blocks.
pub fn gru_layer(dtype: DType, density: f64) -> BlockSparse {
    let ([rows, cols], density) = (GRU_SHAPE, Density::new(density).unwrap());
    let weights = gaussian(rows * cols, 0.5);
    let layer = BlockSparse::prune(
        Matrix::new(&weights[..], rows, cols).unwrap(),
        density,
        Block::FourByFour,
        dtype,
    );
    layer.unwrap().with_bias(&gaussian(rows, 1.0)).unwrap()
}
