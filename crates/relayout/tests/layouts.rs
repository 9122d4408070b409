//! Seeded random layouts on every target, against the formula for a single element.

use packmat_relayout::{ElementSize, Error, Layout, Quantization, Slice, Target, TileMaps};
use packmat_tensor::DType;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom, seq::SliceRandom};

const SIZES: [ElementSize; 6] = {
    use ElementSize::*;
    [One, One, One, Two, Four, Eight]
};

fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    let extend = |all: Vec<Vec<usize>>, &len: &usize| {
        all.iter().flat_map(|i| (0..len).map(|j| [i, &[j][..]].concat())).collect()
    };
    shape.iter().fold(vec![vec![]], extend)
}

/// `formula` gives the byte of an element in the first execution.
fn check(
    rng: &mut SmallRng,
    layout: Layout,
    size: ElementSize,
    formula: impl Fn(&[usize]) -> usize,
) {
    let size = size as usize;
    let one_execution = layout.padded_bytes();
    let flip = rng.random::<bool>();
    let layout = layout.repeated(rng.random_range(1..=2)).unwrap();
    let padded: Vec<u8> = (0..layout.padded_bytes()).map(|_| rng.random()).collect();
    let mut expected = Vec::new();
    let mut zero_padded = vec![0; padded.len()];
    let mut in_place = !flip;
    for execution in 0..layout.executions() {
        for index in indices(layout.shape()) {
            let at = execution * one_execution + formula(&index);
            assert_eq!(layout.position(execution, &index), Some(at));
            in_place &= at == expected.len();
            zero_padded[at..at + size].copy_from_slice(&padded[at..at + size]);
            expected.extend(&padded[at..at + size]);
            *expected.last_mut().unwrap() ^= u8::from(flip) << 7;
        }
    }
    for target in Target::supported() {
        let plan = layout.plan().flip_sign(flip).target(target);
        assert_eq!(plan.is_dense(), in_place);
        let mut dense = vec![7; expected.len()];
        let mut back = vec![7; padded.len()];
        plan.to_dense(&padded, &mut dense).unwrap();
        assert!(dense == expected, "{plan:?}");
        plan.to_padded(&dense, &mut back).unwrap();
        assert!(back == zero_padded, "{plan:?}");

        let (dtype, value): (_, fn(&[u8]) -> f64) = match size {
            1 => (DType::Int8, |bytes| (bytes[0] as i8).into()),
            2 => (DType::UInt16, |bytes| bytemuck::pod_read_unaligned::<u16>(bytes).into()),
            4 => (DType::Int32, |bytes| bytemuck::pod_read_unaligned::<i32>(bytes).into()),
            _ => continue,
        };
        let mut real = vec![0.0; expected.len() / size];
        plan.dequantize(&padded, dtype, Quantization { zero_point: 3, scale: 0.5 }, &mut real)
            .unwrap();
        assert!(
            real.into_iter()
                .eq(expected.chunks(size).map(|bytes| ((value(bytes) - 3.0) * 0.5) as f32)),
            "{plan:?}"
        );
    }
}

#[test]
fn tile_maps() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for _ in 0..120 {
        let size = *SIZES.choose(rng).unwrap();
        let depth = *[1usize, 1, 2, 3, 3, 5, 17, 32, 41, 91].choose(rng).unwrap();
        let pitch = *[depth, depth.next_multiple_of(4), depth.next_multiple_of(4), depth + 2]
            .choose(rng)
            .unwrap();
        let mut cuts = |most: usize| {
            (0..rng.random_range(1..=2)).map(|_| rng.random_range(1..=most)).collect::<Vec<_>>()
        };
        let heights = cuts(3);
        let widths = cuts(if depth < 4 { 150 } else { 9 });
        let [mut y_tile, mut x_tile, mut tile_offset, mut x_offset, mut y_local, mut row_size] =
            [const { Vec::new() }; 6];
        let mut end = 0;
        for (row, &height) in heights.iter().enumerate() {
            y_tile.extend(vec![(row * widths.len()) as i32; height]);
            y_local.extend(0..height as i32);
            for width in &widths {
                tile_offset.push(end as i32);
                end += height * width * pitch;
            }
        }
        for (col, &width) in widths.iter().enumerate() {
            x_tile.extend(vec![col as i32; width]);
            x_offset.extend((0..width).map(|x| (x * pitch) as i32));
            row_size.extend(vec![(width * pitch) as i32; width]);
        }
        // Sometimes the buffer ends with its last element.
        let end = end - if rng.random() { pitch - depth } else { 0 };
        let maps = TileMaps {
            y_tile: &y_tile,
            x_tile: &x_tile,
            tile_offset: &tile_offset,
            x_offset: &x_offset,
            y_local: &y_local,
            row_size: &row_size,
        };
        check(rng, Layout::tiled(maps, depth, size, end * size as usize).unwrap(), size, |i| {
            let pixel = tile_offset[(y_tile[i[0]] + x_tile[i[1]]) as usize]
                + y_local[i[0]] * row_size[i[1]]
                + x_offset[i[1]];
            (pixel as usize + i[2]) * size as usize
        });
    }
}

#[test]
fn strided_views_in_any_order_and_direction() {
    let rng = &mut SmallRng::seed_from_u64(2);
    for _ in 0..100 {
        let size = *SIZES.choose(rng).unwrap();
        let rank = rng.random_range(0..=4);
        let shape: Vec<usize> =
            (0..rank).map(|_| rng.random_range(1..=[1, 5000, 70, 14, 6][rank])).collect();
        let mut order: Vec<usize> = (0..rank).collect();
        order.shuffle(rng);
        let mut strides = vec![0; rank];
        let mut extent = *[1, 1, 1, 2, 3].choose(rng).unwrap();
        let mut offset = 0;
        for axis in order {
            let backwards = rng.random_ratio(1, 5);
            strides[axis] = if backwards { -(extent as isize) } else { extent as isize };
            offset += if backwards { extent * (shape[axis] - 1) } else { 0 };
            extent = extent * shape[axis] + usize::from(rng.random_ratio(1, 4));
        }
        let layout =
            Layout::strided(&shape, &strides, offset, size, extent * size as usize).unwrap();
        check(rng, layout, size, |index| {
            index
                .iter()
                .zip(&strides)
                .fold(offset, |at, (&i, stride)| at.wrapping_add_signed(i as isize * stride))
                * size as usize
        });
    }
}

#[test]
fn permutations() {
    let rng = &mut SmallRng::seed_from_u64(3);
    for &size in &SIZES[2..] {
        check(rng, Layout::permuted(&[83, 70], &[1, 0], size).unwrap(), size, |i| {
            (i[1] * 70 + i[0]) * size as usize
        });
        let planar = Layout::permuted(&[1, 9, 20, 3], &[0, 3, 1, 2], size).unwrap();
        check(rng, planar, size, |i| ((i[2] * 20 + i[3]) * 3 + i[1]) * size as usize);
    }
    assert!(Layout::permuted(&[2, 2], &[0, 0], ElementSize::One).is_err());
    assert_eq!(
        Layout::permuted(&[2, 0], &[1, 0], ElementSize::One).unwrap().plan().to_dense(&[], &mut []),
        Ok(())
    );
}

#[test]
fn slices_must_cover_their_box_exactly() {
    let slice = |rows, offset| Slice { bounds: vec![rows, 10..=12], strides: vec![4, 1], offset };
    let sliced =
        |slices: &[Slice]| Layout::sliced(&[-1..=2, 10..=12], slices, ElementSize::Two, 34);
    let good = [slice(1..=2, 0), slice(-1..=0, 20)];
    assert_eq!(Slice::bounding_box(&good), Some(vec![-1..=2, 10..=12]));
    check(&mut SmallRng::seed_from_u64(4), sliced(&good).unwrap(), ElementSize::Two, |i| {
        [20, 28, 0, 8][i[0]] + 2 * i[1]
    });
    for (second, cause) in [
        (slice(0..=1, 20), "overlap"),
        (slice(0..=0, 20), "cover"),
        (slice(-1..=0, 22), "reaches"),
        (slice(-1..=0, 19), "inside"),
    ] {
        assert!(sliced(&[slice(1..=2, 0), second]).unwrap_err().to_string().contains(cause));
    }
    let error = sliced(&good).unwrap().plan().to_dense(&[0; 34], &mut [0; 23]);
    assert_eq!(error, Err(Error::Size { buffer: "dense", expected: 24, found: 23 }));
}
