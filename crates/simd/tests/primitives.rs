//! Every primitive of every target against plain arithmetic on its lanes.

use bytemuck::{Pod, pod_read_unaligned};
use packmat_simd::{Columns, Extras, Kernel, Simd, Strided, Target, TargetError};

fn lanes<T: Pod>(vector: impl Pod) -> Vec<T> {
    bytemuck::bytes_of(&vector).chunks(size_of::<T>()).map(pod_read_unaligned).collect()
}

#[track_caller]
fn lanewise<T: Pod + PartialEq + std::fmt::Debug, V: Pod>(
    got: V,
    a: V,
    b: V,
    f: impl Fn(T, T) -> T,
) {
    let expected: Vec<T> = lanes(a).into_iter().zip(lanes(b)).map(|(a, b)| f(a, b)).collect();
    assert_eq!(lanes::<T>(got), expected);
}

struct Integers([u8; 256]);

impl Kernel for Integers {
    type Output = ();
    const EXTRAS: Extras = Extras::BYTE_MATRICES.and(Extras::BYTE_TABLES);

    fn run<S: Simd>(self, s: S) {
        let bytes = &self.0;
        let width = 4 * S::LANES;
        let a = s.load_int(bytes);
        let b = s.load_int(&bytes[width..]);
        lanewise(s.and(a, b), a, b, |a: u8, b| a & b);
        lanewise(s.or(a, b), a, b, |a: u8, b| a | b);
        lanewise(s.xor(a, b), a, b, |a: u8, b| a ^ b);
        lanewise(s.add_u8(a, b), a, b, u8::wrapping_add);
        lanewise(s.min_u8(a, b), a, b, u8::min);
        lanewise(s.mul_sign_i8(a, b), a, b, |a: i8, b| a.wrapping_mul(b.signum()));
        lanewise(s.add_i32(a, b), a, b, i32::wrapping_add);
        lanewise(s.shl_u32(a, 5), a, b, |a: u32, _| a << 5);
        lanewise(s.shr_u32(a, 5), a, b, |a: u32, _| a >> 5);
        lanewise(s.as_int(s.i32_to_f32(a)), a, b, |a: i32, _| (a as f32).to_bits() as i32);
        lanewise(s.dot_i16(a, b, a), a, b, |a: i32, b| {
            a.wrapping_add((a >> 16) * (b >> 16))
                .wrapping_add(i32::from(a as i16) * i32::from(b as i16))
        });

        let x = s.i32_to_f32(a);
        let y = s.i32_to_f32(b);
        lanewise(s.less(x, y), a, b, |a: i32, b| -i32::from((a as f32) < b as f32));
        lanewise(s.select(s.splat_u8(0x35), a, b), a, b, |a: u8, b| a & 0x35 | b & !0x35);
        for distance in (0..S::LANES.ilog2()).map(|bit| 1 << bit) {
            let swapped = (0..S::LANES).map(|index| lanes::<f32>(x)[index ^ distance]);
            assert!(lanes::<f32>(s.swap_lanes(x, distance)).into_iter().eq(swapped));
        }
        lanewise(s.repeat_byte(a, 2), a, b, |a: [u8; 4], _| [a[2]; 4]);
        let moved = s.and(s.bytes_from_bits(a, [-3, 13, 28, 2]), s.splat_u32(0xFF0F_FFF8));
        lanewise(moved, a, b, |a: u32, _| {
            u32::from_le_bytes([a << 3, a >> 13, a >> 28, a >> 2].map(|bits| bits as u8))
        });
        for bit in [0, 7] {
            let chosen = s.choose_bytes(b, bit, [a, b]);
            lanewise(chosen, a, b, |a: u8, b| if b >> bit & 1 == 1 { b } else { a });
        }
        let small = s.and(a, s.splat_u8(127));
        lanewise(s.dot_i8_in_pairs(small, b, b), small, b, |a: i16, b| {
            b.wrapping_add((a >> 8) * (b >> 8) + i16::from(a as i8) * i16::from(b as i8))
        });
        lanewise(s.add_i16(a, b), a, b, i16::wrapping_add);
        lanewise(s.mul_u16(a, b), a, b, u16::wrapping_mul);
        lanewise(s.mul_high_u16(a, b), a, b, |a: u16, b| (a as u32 * b as u32 / 65536) as u16);
        for (parity, found) in s.unzip_segments(a, b).into_iter().enumerate() {
            let [a, b] = [a, b].map(lanes::<u32>);
            let joined = a.chunks(4).zip(b.chunks(4)).flat_map(|(a, b)| [a, b].concat());
            assert!(joined.skip(parity).step_by(2).eq(lanes::<u32>(found)));
        }
        let index = |byte: u8| if byte > 200 { 128 } else { byte % width.min(16) as u8 };
        let indices = Vec::from_iter(lanes(b).into_iter().map(index));
        let shuffled = indices.iter().enumerate().map(|(place, &index)| {
            if index == 128 { 0 } else { bytes[place / 16 * 16 + usize::from(index)] }
        });
        assert!(shuffled.eq(lanes::<u8>(s.shuffle_segments(a, s.load_int(&indices)))));
        lanewise(s.sub_u8(a, b), a, b, u8::wrapping_sub);
        lanewise(s.max_u8(a, b), a, b, u8::max);
        lanewise(s.sub_i32(a, b), a, b, i32::wrapping_sub);
        lanewise(s.max_i32(a, b), a, b, i32::max);
        let spread = |segment: &[u8]| vec![*segment.iter().max().unwrap(); segment.len()];
        let largest: Vec<u8> = bytes[..width].chunks(16).flat_map(spread).collect();
        assert_eq!(lanes::<u8>(s.spread_max_u8(a)), largest);
        let permitted = |[first, second]: [i8; 2]| {
            let most = if S::PAIRS_BYTES { 128 } else { 254 };
            let first = i32::from(first).max(-127);
            let second = i32::from(second).max(-127).clamp(-most - first, most - first);
            [first as i8, second as i8]
        };
        let inputs = s.load_int(&lanes(b).into_iter().flat_map(permitted).collect::<Vec<_>>());
        lanewise(s.dot_i8(a, inputs, a), a, inputs, |a: i32, b| {
            let first =
                |byte: u8| if S::BYTE_BIAS == 0 { i32::from(byte as i8) } else { byte.into() };
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            a.wrapping_add(pairs.map(|(a, b)| first(a) * i32::from(b as i8)).sum())
        });
        let levels = [a, b].map(|bytes| s.and(bytes, s.splat_u8(127)));
        let halved = [b, a].map(|bytes| {
            s.load_int(&lanes::<i8>(bytes).into_iter().map(|byte| byte / 2).collect::<Vec<_>>())
        });
        let largest = [s.splat_u8(127); 2];
        let at_the_limit = |sign: i8| [64, 65].map(|byte| s.splat_u8((sign * byte) as u8));
        for (levels, inputs) in
            [(levels, halved), (largest, at_the_limit(1)), (largest, at_the_limit(-1))]
        {
            let in_turn = s.dot_i8(levels[1], inputs[1], s.dot_i8(levels[0], inputs[0], a));
            assert_eq!(lanes::<i32>(s.dot_i8_twice(levels, inputs, a)), lanes::<i32>(in_turn));
        }
        let words = bytemuck::cast::<[i8; 16], [[u32; 2]; 2]>(std::array::from_fn(|at| {
            bytes[at + 99] as i8 / 2
        }));
        let matrices = s.interleave_sums(s.dot_i8_2x2([a, b], words, s.interleave_sums([b, a])));
        for ((sum, start), [first, second]) in matrices.into_iter().zip([b, a]).zip(words) {
            let in_turn = s.dot_i8(b, s.splat_u32(second), s.dot_i8(a, s.splat_u32(first), start));
            assert_eq!(lanes::<i32>(sum), lanes::<i32>(in_turn));
        }
        let low_halves = lanes::<u32>([a, b]).into_iter().map(|word| word as u16);
        assert!(lanes::<u16>(s.halve_u32([a, b])).into_iter().eq(low_halves));
        let repeated = s.repeat_32_bytes(bytes.first_chunk().unwrap());
        assert_eq!(lanes::<u8>(repeated), bytes[..32].repeat(2)[..width]);
        let scattered = s.load_segments(|segment| &bytes.as_chunks().0[3 * segment]);
        assert!(
            lanes::<u8>(scattered).iter().eq(bytes.chunks(16).step_by(3).flatten().take(width))
        );
        let words = s.load_words(|lane| &bytes.as_chunks().0[3 * lane]);
        assert!(lanes::<u8>(words).iter().eq(bytes.chunks(4).step_by(3).flatten().take(width)));
        for (half, words) in
            s.load_word_pairs(|lane| &bytes.as_chunks().0[lane]).into_iter().enumerate()
        {
            let expected = bytes.chunks(4).skip(half).step_by(2).flatten().take(width);
            assert!(lanes::<u8>(words).iter().eq(expected));
        }
        let table = bytes.last_chunk().unwrap();
        lanewise(s.lookup32(table, s.and(a, s.splat_u8(31))), a, b, |a: u8, _| {
            table[usize::from(a & 31)]
        });
        let table = bytes.last_chunk().unwrap();
        lanewise(s.lookup64(table, s.and(a, s.splat_u8(63))), a, b, |a: u8, _| {
            table[usize::from(a & 63)]
        });

        let table = bytes.last_chunk().unwrap();
        let nibbles = s.and(a, s.splat_u8(15));
        lanewise(s.lookup(s.table(table), nibbles), a, b, |a: u8, _| table[usize::from(a & 15)]);
        let below_128 = s.and(a, s.splat_u8(127));
        lanewise(s.lookup_wrapping(s.table(table), below_128), a, b, |a: u8, _| {
            table[usize::from(a & 15)]
        });
        let [_, doubled] = s.map_table(table, |v| [v, s.add_u8(v, v)]);
        lanewise(s.lookup(doubled, nibbles), a, b, |a: u8, _| table[usize::from(a & 15)] << 1);
        let table = bytes.last_chunk().unwrap();
        lanewise(s.lookup128(table, a), a, b, |a: u8, _| table[usize::from(a & 127)]);

        let words = lanes::<u32>(a);
        let halves = lanes::<u16>(a);
        lanewise(s.as_int(s.permute(s.as_f32(a), b)), a, b, |_, i: u32| {
            words[i as usize % words.len()]
        });
        lanewise(s.permute_u16(a, b), a, b, |_, i: u16| halves[usize::from(i) % halves.len()]);

        let signed: Vec<i8> = lanes(a);
        assert!(
            lanes::<i32>(s.load_i8_as_i32(bytes)).iter().zip(&signed).all(|(&a, &b)| a == b.into())
        );
        assert!(
            lanes::<i16>(s.load_i8_as_i16(bytes)).iter().zip(&signed).all(|(&a, &b)| a == b.into())
        );
        assert!(
            lanes::<u32>(s.load_u16_as_u32(bytes))
                .iter()
                .zip(lanes::<u16>(a))
                .all(|(&a, b)| a == b.into())
        );
        let half = bytes[..width / 2].iter();
        let expected: Vec<u8> = half.clone().map(|b| b & 15).chain(half.map(|b| b >> 4)).collect();
        assert_eq!(lanes::<u8>(s.load_nibbles(bytes)), expected);
        let table = bytes.last_chunk().unwrap();
        let found = expected.iter().map(|&nibble| table[usize::from(nibble)]);
        assert!(lanes::<u8>(s.lookup_nibbles(s.table(table), bytes)).into_iter().eq(found));
        let four = [a, b, s.load_int(&bytes[2 * width..]), s.load_int(&bytes[3 * width..])];
        assert!(lanes::<u8>(s.narrow_u32(four)).iter().eq(bytes.iter().step_by(4).take(width)));

        let kept = bytes[..width].chunks(4).flat_map(|lane| &lane[..3]);
        assert!(lanes::<u8>(s.drop_high_u8(a))[..3 * S::LANES].iter().eq(kept));
        assert_eq!(
            lanes::<u8>(s.join_halves(a, b)),
            [&bytes[..width / 2], &bytes[width * 3 / 2..2 * width]].concat()
        );
        let repeated: Vec<S::Int> = (0..8).map(|part| s.repeat_pair(&[5, 7], part)).collect();
        assert!(repeated.iter().flat_map(|&v| lanes::<u32>(v)).eq([5, 7].repeat(4 * S::LANES)));
        let vectors: Vec<_> = bytes.chunks(width).map(|v| s.load_int(v)).collect();
        let words: Vec<i32> = lanes(*bytes);
        let pair_sum = |i| {
            (0..S::LANES.max(8))
                .filter(|w| w % 8 / 2 == i)
                .fold(0i32, |sum, w| sum.wrapping_add(words[w]))
        };
        assert_eq!(s.sum_pairs_i32(&vectors), [0, 1, 2, 3].map(pair_sum));

        let split = |zipped: [S::Int; 2]| -> Vec<[u8; 2]> {
            let halves = [(0, 0), (0, 1), (1, 0), (1, 1)];
            halves
                .iter()
                .flat_map(|&(v, odd)| lanes(zipped[v]).into_iter().skip(odd).step_by(2))
                .collect()
        };
        let pair = |i: usize| [bytes[i], bytes[width + i]];
        assert!(split(s.zip_u8(a, b)).into_iter().eq((0..width).map(S::zipped_position).map(pair)));
        assert!(split(s.zip_u8(s.deal_u8(a), s.deal_u8(b))).into_iter().eq((0..width).map(pair)));
    }
}

struct Floats([u8; 256]);

impl Kernel for Floats {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        // Small numbers with few bits, so that sums and products are exact in any order.
        let values = self.0.map(|byte| f32::from(byte as i8) + 0.5);
        let [a, b, c, d] = [0, 16, 32, 48].map(|at| s.load(&values[at..]));
        lanewise(s.add(a, b), a, b, |a: f32, b| a + b);
        lanewise(s.sub(a, b), a, b, |a: f32, b| a - b);
        lanewise(s.mul(a, b), a, b, |a: f32, b| a * b);
        lanewise(s.div(a, b), a, b, |a: f32, b| a / b);
        lanewise(s.mul_add(a, b, a), a, b, |a: f32, b| a * b + a);
        lanewise(s.min(a, b), a, b, f32::min);
        lanewise(s.max(a, b), a, b, f32::max);
        lanewise(s.min(s.splat(f32::NAN), b), a, b, |_, b: f32| b);
        lanewise(s.abs(a), a, b, |a: f32, _| a.abs());
        assert!(lanes::<f32>(s.max(a, s.splat(f32::NAN))).iter().all(|x| x.is_nan()));
        assert_eq!(s.sum4([a, b, c, d]), [a, b, c, d].map(|v| lanes::<f32>(v).iter().sum::<f32>()));
        let fold = |v, f| lanes::<f32>(v).into_iter().reduce::<fn(f32, f32) -> f32>(f).unwrap();
        assert_eq!(
            s.fold4([a, b, c, d], |a, b| s.max(a, b)),
            [a, b, c, d].map(|v| fold(v, f32::max))
        );
        assert_eq!(s.extremes(a, b), [fold(a, f32::min), fold(b, f32::max)]);

        let quad = values.first_chunk().unwrap();
        assert!(
            (0..4)
                .flat_map(|part| lanes::<f32>(s.repeat_quad(quad, part)))
                .eq(quad.repeat(S::LANES))
        );
        let vectors: Vec<_> = values.chunks(S::LANES).map(|v| s.load(v)).collect();
        assert_eq!(
            s.sum_quads(&vectors),
            [0, 4, 8, 12].map(|i| values[i..i + 4].iter().sum::<f32>())
        );

        let mut square = std::array::from_fn(|row| s.load(&values[16 * row..]));
        s.transpose(&mut square);
        for col in 0..S::LANES {
            assert!(
                lanes::<f32>(square[col])
                    .iter()
                    .eq(values[col..].iter().step_by(16).take(S::LANES))
            );
        }

        let x = s.widen(a);
        let y = s.widen(b);
        assert!(lanes::<f64>(x).iter().zip(&values).all(|(&x, &v)| x == v.into()));
        let mut stored = [0.0; 16];
        s.store_f64(x, &mut stored);
        assert_eq!(stored[..S::LANES], lanes::<f64>(x));
        lanewise(s.add_f64(x, y), x, y, |x: f64, y| x + y);
        lanewise(s.mul_add_f64(x, y, x), x, y, |x: f64, y| x * y + x);
        assert_eq!(s.sum_f64(x), s.sum(a).into());
    }
}

struct Records;

impl Kernel for Records {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        const LEN: usize = 21;
        let bytes: Vec<u8> = (0..LEN * S::LANES).map(|index| (index * 7 % 113) as u8).collect();
        let records = Strided::new(s, &bytes, LEN).part(2, 19);
        for (word, vector) in records.words(3).into_iter().enumerate() {
            let expected = bytes.chunks(LEN).flat_map(|record| &record[5 + 4 * word..][..4]);
            assert!(lanes::<u8>(vector).iter().eq(expected));
        }
        let halves: Vec<u8> =
            bytes.chunks(LEN).flat_map(|record| [record[19], record[20]]).collect();
        let at = |offset: usize| move |record: &[u8]| pod_read_unaligned(&record[offset..][..2]);
        assert_eq!(lanes::<f32>(records.f16(at(17))), lanes::<f32>(s.load_f16(&halves)));

        // Six parts of three bytes fit into 19.
        let firsts = records.parts(3, 4..6).map(|part| lanes::<f32>(part.f16(at(0))));
        assert!(firsts.eq([12, 15].map(|offset| lanes::<f32>(records.f16(at(offset))))));
    }
}

#[test]
fn records_are_read_into_lanes() {
    Target::supported().for_each(|target| target.run(Records));
}

#[test]
#[cfg(panic = "unwind")]
#[should_panic(expected = "indices.end")]
fn a_part_past_the_records_is_refused() {
    struct PastTheEnd;
    impl Kernel for PastTheEnd {
        type Output = usize;

        fn run<S: Simd>(self, s: S) -> usize {
            Strided::new(s, &vec![0; 19 * S::LANES], 19).parts(3, 4..7).count()
        }
    }
    Target::default().run(PastTheEnd);
}

#[test]
fn primitives_match_plain_arithmetic() {
    let mut state = 1u32;
    for round in 0..40 {
        let bytes = std::array::from_fn(|_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let byte = (state >> 24) as u8;
            if round % 2 == 0 { byte } else { [0, 0, 0x80, 0x7F, 0xFF][usize::from(byte) % 5] }
        });
        for target in Target::supported() {
            target.run(Integers(bytes));
            target.run(Floats(bytes));
        }
    }
}

/// `cargo xtask test-targets` sets the variable, so that an emulator cannot skip a target unseen.
#[cfg(not(target_arch = "wasm32"))]
fn report(line: &str) {
    println!("{line}");
}

/// Plain WebAssembly has no standard output, so `xtask/run-wasm.mjs` lends it a function.
#[cfg(target_arch = "wasm32")]
#[allow(unsafe_code)]
fn report(line: &str) {
    #[link(wasm_import_module = "runner")]
    // SAFETY: that is its type. It only reads the module's memory, and checks the bounds.
    unsafe extern "C" {
        safe fn print(text: *const u8, len: usize);
    }
    print(line.as_ptr(), line.len());
}

#[test]
fn the_expected_targets_are_detected() {
    let names: Vec<_> = Target::supported().map(Target::name).collect();
    report(&format!("targets under test: {}", names.join(" ")));
    assert_eq!(names.last(), Some(&"scalar"));
    if let Ok(best) = std::env::var("PACKMAT_EXPECT_TARGET") {
        assert_eq!(names[0], best);
    }
}

#[test]
fn names_parse_or_say_why_not() {
    for target in Target::supported() {
        assert_eq!(target.name().parse(), Ok(target));
    }
    let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
    assert_eq!(foreign.parse::<Target>(), Err(TargetError::Unsupported(foreign.into())));
    assert_eq!("mmx".parse::<Target>(), Err(TargetError::Unknown("mmx".into())));
}

#[test]
fn columns_split_every_row() {
    let mut buffer = [0; 7];
    let (mut left, mut right) = Columns::new(&mut buffer, 3).split_at(1);
    for row in 0..left.rows() {
        left.row(row).fill(1);
        right.row(row).fill(2);
    }
    let [upper, lower] = right.rows_from(0);
    lower[1] += upper[0];
    assert_eq!(buffer, [1, 2, 2, 1, 2, 4, 0]);
}
