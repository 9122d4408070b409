use packmat_kernels::RowsMut;
use packmat_kernels::attention::{Pairs, Rotations};

use crate::{gaussian, targets};

#[test]
fn rotations_meet_their_bound() {
    const HEADS: usize = 2;
    let positions = [(1 << 24) - 1, 0, (1 << 24) - 3];
    for [head_len, turned] in [[2, 2], [64, 64], [81, 38]] {
        let x = gaussian(positions.len() * HEADS * head_len, 1.0, 1);
        for pairs in [Pairs::Halves, Pairs::Neighbours] {
            let mut expected = Vec::from_iter(x.iter().map(|&x| [f64::from(x), 0.0]));
            for (index, head) in expected.chunks_mut(head_len).enumerate() {
                for pair in 0..turned / 2 {
                    let position = positions[index / HEADS] as f64;
                    let angle = position / 1e4f64.powf(pair as f64 / (turned / 2) as f64);
                    let [i, j] = if pairs == Pairs::Halves {
                        [pair, pair + turned / 2]
                    } else {
                        [2 * pair, 2 * pair + 1]
                    };
                    let [a, b] = [-2.0 * head[i][0], -2.0 * head[j][0]];
                    let bound = 2e-7 * a.hypot(b);
                    head[i] = [a * angle.cos() - b * angle.sin(), bound];
                    head[j] = [b * angle.cos() + a * angle.sin(), bound];
                }
            }
            let rotations = Rotations::new(pairs, &Rotations::frequencies(1e4, turned), positions)
                .unwrap()
                .scaled(-2.0);
            for target in targets() {
                let mut got = x.clone();
                rotations
                    .apply(target, RowsMut::new(&mut got, HEADS * head_len).unwrap(), head_len)
                    .unwrap();
                for (&got, [expected, bound]) in got.iter().zip(&expected) {
                    assert!((f64::from(got) - expected).abs() <= *bound, "{pairs:?} on {target}");
                }
            }
        }
    }
}
