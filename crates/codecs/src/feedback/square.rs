//! Matrices of 64 × 64, of which large ones are made so that their products stay in the cache.

use std::ops::{Deref, DerefMut};

use packmat_simd::{Extras, Kernel, Simd, Target};

/// The rows and the columns of a square.
pub(crate) const SIDE: usize = 64;

/// The lower triangle of a large matrix: for each block of rows, its squares up to the diagonal.
/// Those that hold only zeros are left out.
pub(crate) type Triangle = Vec<Vec<Option<Box<Square>>>>;

#[derive(Clone, Debug)]
#[repr(align(64))]
pub(crate) struct Square([[f32; SIDE]; SIDE]);

impl Square {
    pub(crate) const ZERO: Self = Self([[0.0; SIDE]; SIDE]);

    pub(crate) fn from_fn(value: impl Fn(usize, usize) -> f32) -> Self {
        Self(std::array::from_fn(|row| std::array::from_fn(|col| value(row, col))))
    }

    /// As a part of a [`Triangle`].
    pub(crate) fn unless_zero(self) -> Option<Box<Self>> {
        self.as_flattened().iter().any(|&value| value != 0.0).then(|| Box::new(self))
    }

    pub(crate) fn transpose(&mut self) {
        for i in 0..SIDE {
            for j in 0..i {
                (self[i][j], self[j][i]) = (self[j][i], self[i][j]);
            }
        }
    }

    /// `self += aᵀ·b`.
    pub(crate) fn add_products(&mut self, target: Target, a: &Self, b: &Self) {
        target.run(AddProducts::<true> { sums: self, a, b });
    }

    /// `self += a·b`.
    pub(crate) fn add_plain_products(&mut self, target: Target, a: &Self, b: &Self) {
        target.run(AddProducts::<false> { sums: self, a, b });
    }
}

impl Deref for Square {
    type Target = [[f32; SIDE]; SIDE];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Square {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

struct AddProducts<'a, const TRANSPOSES_A: bool> {
    sums: &'a mut Square,
    a: &'a Square,
    b: &'a Square,
}

impl<const TRANSPOSES_A: bool> Kernel for AddProducts<'_, TRANSPOSES_A> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        /// A tile of sums stays in registers.
        const ROWS: usize = 4;
        const MOST_VECTORS: usize = 4;
        let vectors = if S::REGISTERS >= 32 { MOST_VECTORS } else { MOST_VECTORS / 2 };
        let Self { sums, a, b } = self;
        for part in 0..SIDE / (vectors * S::LANES) {
            let lane = part * vectors * S::LANES;
            for (group, sums) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
                let mut tile = [[s.splat(0.0); MOST_VECTORS]; ROWS];
                for (inner, b) in b.iter().enumerate() {
                    for row in 0..ROWS {
                        let outer = group * ROWS + row;
                        let factor =
                            s.splat(if TRANSPOSES_A { a[inner][outer] } else { a[outer][inner] });
                        for vector in 0..vectors {
                            let product = s.mul(factor, s.load(&b[lane + vector * S::LANES..]));
                            tile[row][vector] = s.add(tile[row][vector], product);
                        }
                    }
                }
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        let sums = &mut sums[row][lane + vector * S::LANES..];
                        s.store(s.add(s.load(sums), tile[row][vector]), sums);
                    }
                }
            }
        }
    }
}
