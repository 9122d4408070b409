//! A reduction of one's own, without `unsafe`: the largest difference between two streams.

use packmat_kernels::Target;
use packmat_kernels::reduce::{Reduction, Simd, reduce_pairs};
use packmat_tensor::{Codec, Tensor};

struct LargestGap;

impl Reduction<2> for LargestGap {
    type Output = f32;
    type State<S: Simd> = S::F32;

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> S::F32 {
        s.splat(0.0)
    }

    #[inline(always)]
    fn step<S: Simd>(&self, s: S, largest: S::F32, [a, b]: [S::F32; 2]) -> S::F32 {
        s.max(s.abs(s.sub(a, b)), largest)
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, gaps: &[S::F32]) -> f32 {
        let mut largest = s.splat(0.0);
        for &gap in gaps {
            largest = s.max(largest, gap);
        }
        s.extremes(largest, largest)[1]
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let values: Vec<f32> = (0..10_000).map(|i| (i as f32).sin()).collect();
    for &codec in Codec::ALL {
        let encoded = Tensor::encode(codec, [values.len()], &values)?;
        for target in Target::supported() {
            let gap = reduce_pairs(target, encoded.stream()?, &values[..], &LargestGap)?;
            println!("{codec:>4} on {target:<10} is off by at most {gap:.2e}");
        }
    }
    Ok(())
}
