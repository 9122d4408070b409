//! Layouts with the shapes and tilings of real Edge TPU outputs.

use packmat_relayout::{ElementSize, Layout, Slice, TileMaps};

/// Bytes `[height, width, depth]` in a grid of tiles, with the depth padded to a multiple of 4.
pub fn tiled([height, width, depth]: [usize; 3], [down, across]: [usize; 2]) -> Layout {
    let cut = |len: usize, parts: usize| {
        (0..parts)
            .map(|part| (len / parts + usize::from(part < len % parts)) as i32)
            .collect::<Vec<_>>()
    };
    let heights = cut(height, down);
    let widths = cut(width, across);
    let pitch = depth.next_multiple_of(4) as i32;
    let each = |sizes: &[i32], value: &dyn Fn(i32, i32, i32) -> i32| -> Vec<i32> {
        (0..)
            .zip(sizes)
            .flat_map(|(tile, &size)| (0..size).map(move |local| value(tile, size, local)))
            .collect()
    };
    let sizes =
        heights.iter().flat_map(|height| widths.iter().map(move |width| height * width * pitch));
    let tile_offset: Vec<i32> =
        sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
    let maps = TileMaps {
        y_tile: &each(&heights, &|tile, _, _| tile * across as i32),
        y_local: &each(&heights, &|_, _, local| local),
        x_tile: &each(&widths, &|tile, _, _| tile),
        x_offset: &each(&widths, &|_, _, local| local * pitch),
        row_size: &each(&widths, &|_, size, _| size * pitch),
        tile_offset: &tile_offset,
    };
    Layout::tiled(maps, depth, ElementSize::One, height * width * pitch as usize).unwrap()
}

/// Bytes `[2, 1, 64, 64, 17]` in 16 slices, with the last axis padded to 20.
pub fn sliced() -> Layout {
    let slice = |index: i32| {
        let y = index / 4 * 16;
        let x = index % 4 * 16;
        let bounds = vec![0..=1, 0..=0, y..=y + 15, x..=x + 15, 0..=16];
        Slice { bounds, strides: vec![5120, 5120, 320, 20, 1], offset: 10_240 * index as usize }
    };
    let slices: Vec<Slice> = (0..16).map(slice).collect();
    Layout::sliced(&Slice::bounding_box(&slices).unwrap(), &slices, ElementSize::One, 163_840)
        .unwrap()
}
