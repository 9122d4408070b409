use packmat_kernels::Error;
use packmat_kernels::aggregate::{RunningSum, WeightedMean};
use packmat_tensor::{Block, BlockSparse, Codec, DType, Entry, Matrix, SparseTensor, Tensor};

use crate::{gaussian, in_pool, targets};

#[test]
fn means_and_sums_take_every_kind_of_input_and_merge() {
    let shape = [9, 131];
    let values = gaussian(9 * 131, 1.0, 1);
    let mut entries: Vec<Entry> = Codec::ALL
        .iter()
        .map(|&codec| Entry::new("", Tensor::encode(codec, shape, &values).unwrap()))
        .collect();
    let positive = Tensor::from_values(
        shape,
        values.iter().map(|&x| f64::from(x.max(0.0))).collect::<Vec<_>>(),
    )
    .unwrap();
    let blocks = BlockSparse::from_nonzeros(
        Matrix::new(&values[..], 9, 131).unwrap(),
        Block::FourByFour,
        DType::Bf16,
    )
    .unwrap();
    entries.extend([
        Entry::from_sparse("", SparseTensor::from_dense(&positive).unwrap()),
        Entry::new("", positive),
        Entry::from_block_sparse("", blocks),
    ]);
    let decoded: Vec<Vec<f32>> = entries.iter().map(|entry| entry.to_f32().unwrap()).collect();
    let check = |got: Tensor, weight: &dyn Fn(usize) -> f64| {
        let expected = |i: usize| {
            decoded
                .iter()
                .enumerate()
                .map(|(n, values)| weight(n) * f64::from(values[i]))
                .sum::<f64>()
        };
        assert!(
            got.values::<f64>()
                .unwrap()
                .iter()
                .enumerate()
                .all(|(i, got)| (got - expected(i)).abs() < 1e-13)
        );
    };
    for target in targets() {
        let mut means = [0; 2].map(|_| WeightedMean::new(shape).unwrap().target(target));
        let mut sums = [0; 2].map(|_| RunningSum::new(DType::F32, shape).unwrap());
        for (n, entry) in entries.iter().enumerate() {
            means[n % 2].add(entry, n as f64 + 1.0).and(sums[n % 2].add(entry)).unwrap();
        }
        let [mut mean, other_mean] = means;
        let [mut sum, other_sum] = sums;
        mean.merge(&other_mean).and(sum.merge(&other_sum)).unwrap();
        // Errors leave the state as it was.
        assert!(
            [0.0, -1.0, f64::NAN]
                .iter()
                .all(|&weight| matches!(mean.add(&entries[0], weight), Err(Error::Weight(_))))
        );
        assert!(mean.add(&entries[0].clone().reshaped([131, 9]).unwrap(), 1.0).is_err());
        let total_weight = (1..=entries.len()).sum::<usize>() as f64;
        check(mean.finish().unwrap(), &|n| (n as f64 + 1.0) / total_weight);
        check(sum.finish().unwrap(), &|_| 1.0);
    }
    assert!(WeightedMean::new([1]).unwrap().finish().is_err());
}

#[test]
fn a_mean_does_not_depend_on_threads() {
    let values: Vec<f32> = (0..600_000).map(|i| i as f32).collect();
    let entry = Entry::new("", Tensor::from_values([values.len()], values.clone()).unwrap());
    for threads in [1, 3] {
        let mut mean = WeightedMean::new([values.len()]).unwrap();
        in_pool(threads, || mean.add(&entry, 3.0)).unwrap();
        assert!(
            mean.finish()
                .unwrap()
                .values::<f64>()
                .unwrap()
                .iter()
                .zip(&values)
                .all(|(&mean, &x)| mean == f64::from(x))
        );
    }
}

#[test]
fn integer_overflow_changes_nothing() {
    let tensor = |values: [i32; 3]| Tensor::from_values([3], values.to_vec()).unwrap();
    let mut sum = RunningSum::new(DType::Int32, [3]).unwrap();
    sum.add(&Entry::new("", tensor([1, -2, i32::MAX]))).unwrap();
    assert!(matches!(
        sum.add(&Entry::new("", tensor([5, 5, 1]))),
        Err(Error::Overflow { index: 2, .. })
    ));
    assert!(matches!(sum.merge(&sum.clone()), Err(Error::Overflow { index: 2, .. })));
    assert!(sum.add(&Entry::new("", Tensor::from_values([3], vec![0i64; 3]).unwrap())).is_err());
    sum.add(&Entry::from_sparse("", SparseTensor::from_dense(&tensor([0, 7, 0])).unwrap()))
        .unwrap();
    assert_eq!(
        (sum.count(), sum.finish().unwrap().values::<i32>().unwrap()),
        (2, &[1, 5, i32::MAX][..])
    );
}
