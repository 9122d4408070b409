//! Every codec on every target. One binary, since an emulator boots for each.

mod calibrated;
mod plain_trellis;
mod streams;
mod trellis;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|x| x.to_bits()).collect()
}

fn squared_error(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum()
}

fn gaussian(len: usize, deviation: f32) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(len as u64);
    (0..len).map(|_| deviation * rng.sample::<f32, _>(StandardNormal)).collect()
}
