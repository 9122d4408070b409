//! Both routes on a codec that is laid out as none of the real ones is: groups of 32 bytes with
//! their grid at the end, so that a block of the widest vectors spans two.

use std::marker::PhantomData;

use bytemuck::pod_read_unaligned;
use packmat_codecs::vector::{Decoder, Element, Geometry, Grid, InOrder, StreamFormat, four};
use packmat_simd::{MAX_LANES, Simd};

use super::arithmetic::{Arithmetic, Bytes, Floats, Shorts};
use super::*;
use crate::Precision;
use crate::families::Route;

const GROUP: usize = 32;
const GROUP_BYTES: usize = GROUP + 8;

/// Its decoder to `E`.
struct Trailing<E>(PhantomData<E>);

fn integer(frame: &[u8], index: usize) -> i8 {
    frame[index / GROUP * GROUP_BYTES + index % GROUP] as i8
}

fn step_and_shift(frame: &[u8], group: usize) -> [f32; 2] {
    pod_read_unaligned(&frame[group * GROUP_BYTES + GROUP..][..8])
}

trait Plain: Element {
    /// The block whose element `i` is value `index(i)` of `frame`.
    fn block<S: Simd>(s: S, frame: &[u8], index: impl Fn(usize) -> usize) -> Self::Block<S>;
}

fn elements<S: Simd, T>(element: impl Fn(usize) -> T) -> [T; MAX_BLOCK] {
    std::array::from_fn(|i| element(i % (4 * S::LANES)))
}

impl Plain for f32 {
    fn block<S: Simd>(s: S, frame: &[u8], index: impl Fn(usize) -> usize) -> [S::F32; 4] {
        let values = elements::<S, _>(|i| Trailing::<f32>::value(frame, index(i)));
        four(|v| s.load(&values[v * S::LANES..]))
    }
}

impl Plain for i16 {
    fn block<S: Simd>(s: S, frame: &[u8], index: impl Fn(usize) -> usize) -> [S::Int; 2] {
        let values = elements::<S, _>(|i| i16::from(integer(frame, index(i))));
        [s.load_int(&values), s.load_int(&values[2 * S::LANES..])]
    }
}

impl Plain for i8 {
    fn block<S: Simd>(s: S, frame: &[u8], index: impl Fn(usize) -> usize) -> S::Int {
        s.load_int(&elements::<S, _>(|i| integer(frame, index(i)) as u8 ^ S::BYTE_BIAS))
    }
}

impl<E: Plain> Decoder for Trailing<E> {
    type Element = E;
    type Header<S: Simd> = ();
    const LARGEST: usize = 128;
    const HAS_SHIFT: bool = true;

    fn header<S: Simd>(_: S, _: &[u8]) {}

    fn decode<S: Simd>(s: S, (): (), frame: &[u8], block: usize) -> E::Block<S> {
        E::block(s, frame, |i| block * 4 * S::LANES + Self::position::<S>(i))
    }

    /// Each lane gets four neighbours, and so stays within one group.
    fn position<S: Simd>(index: usize) -> usize {
        let word = index / E::PER_WORD;
        4 * (word % S::LANES) + word / S::LANES * E::PER_WORD + index % E::PER_WORD
    }

    fn grid<S: Simd>(s: S, (): (), frame: &[u8]) -> Grid<S> {
        let lanes = |part: usize| -> [f32; MAX_LANES] {
            std::array::from_fn(|lane| step_and_shift(frame, lane % S::LANES * 4 / GROUP)[part])
        };
        Grid { step: s.load(&lanes(0)), shift: s.load(&lanes(1)) }
    }
}

impl<E: Plain> InOrder for Trailing<E> {
    fn decode_in_order<S: Simd>(s: S, (): (), frame: &[u8], block: usize) -> E::Block<S> {
        E::block(s, frame, |i| block * 4 * S::LANES + i)
    }
}

impl StreamFormat for Trailing<f32> {
    const GEOMETRY: Geometry = Geometry::whole_groups(GROUP, GROUP_BYTES);
    type Shorts = Trailing<i16>;
    type Bytes = Trailing<i8>;

    fn value(group: &[u8], index: usize) -> f32 {
        let [step, shift] = step_and_shift(group, index / GROUP);
        f32::from(integer(group, index)) * step - shift
    }
}

/// Numbers from -128 to 127 without a pattern.
fn scrambled(index: usize) -> i8 {
    let mixed = (index as u32).wrapping_mul(0x9E37_79B9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B) >> 24) as i8
}

fn stream(groups: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for group in 0..groups {
        bytes.extend((0..GROUP).map(|i| scrambled(group * GROUP + i) as u8));
        let step = 1.0 + (group % 3) as f32;
        bytes.extend(bytemuck::bytes_of(&[step, f32::from(scrambled(group)) / 8.0]));
    }
    bytes
}

fn multiply<A: Arithmetic>(
    weights: &Operand<'_>,
    route: Route,
    request: Request,
    x: &[f32],
) -> Vec<f32> {
    let Operand { rows, cols, .. } = *weights;
    let routes = Routes::new::<Trailing<f32>>();
    let plan = routes.plan_for(weights, route, request);
    let pack = |x: &[f32]| {
        let mut panel = InputPanel::default();
        let x = Rows::new(x, cols).unwrap();
        match route {
            // It takes the outlier even where the model of times would rather not.
            Route::Gemv => panel.stream_gemv.pack::<A, Trailing<f32>>(weights, &plan, || 9, x),
            Route::Gemm => routes.pack(weights, &plan, x, &mut panel),
        }
        .unwrap();
        panel
    };
    let panels = Vec::from_iter(x.chunks(plan.panel_inputs * cols).map(pack));
    let mut y = vec![f32::NAN; request.batch * rows];
    routes.multiply(weights, &plan, &panels, 0..rows, &mut |mut tile| {
        let own = tile.rows.clone();
        tile.each_input()
            .for_each(|(input, sums)| y[input * rows..][own.clone()].copy_from_slice(sums));
    });
    y
}

fn check<A: Arithmetic>(precision: Precision, bound: f64) {
    // Rows of an odd number of groups, and rows that start inside one.
    for (cols, origin) in [(9 * GROUP, 0), (9 * GROUP, 5), (500, GROUP)] {
        let rows = 29;
        let bytes = &stream((origin + rows * cols).div_ceil(GROUP));
        let weights = Operand { bytes, origin, rows, cols, stride: cols, scale: 0.5 };
        let weight =
            |row, col| f64::from(Trailing::<f32>::value(bytes, weights.start(row) + col)) / 2.0;
        for (route, batch) in [(Route::Gemv, 1), (Route::Gemv, 7), (Route::Gemm, 19)] {
            let mut x: Vec<f32> =
                (0..batch * cols).map(|i| f32::from(scrambled(i + 999))).collect();
            x[40] = 3000.0;
            let dot =
                |x: &[f32], row| (0..cols).map(|col| f64::from(x[col]) * weight(row, col)).sum();
            let expected: Vec<f64> =
                x.chunks(cols).flat_map(|x| (0..rows).map(move |row| dot(x, row))).collect();
            for target in Target::supported() {
                let y = multiply::<A>(&weights, route, Request { target, precision, batch }, &x);
                let noise: f64 =
                    y.iter().zip(&expected).map(|(&y, exact)| (f64::from(y) - exact).powi(2)).sum();
                let error =
                    (noise / expected.iter().map(|exact| exact * exact).sum::<f64>()).sqrt();
                assert!(
                    error < bound,
                    "{cols} from {origin}, {route:?} of {batch} on {target}: {error:e}"
                );
            }
        }
    }
}

#[test]
fn small_groups_with_their_grid_at_the_end() {
    check::<Floats>(Precision::Exact, 1e-6);
    check::<Shorts>(Precision::Fast, 1e-3);
    check::<Bytes>(Precision::Int8, 2e-2);
}
