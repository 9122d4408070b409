//! Rounding each run of 8 values to the nearest entries of a lattice, for one group in each lane.
//!
//! The signs are stored apart, so an entry only has to match the magnitudes. All entries are tried.
//! That is cheap because their halves repeat:
//!
//! ```text
//! for each half of an entry, and each of the up to 81 forms that it can have: what that form costs
//! for each entry: add the costs of its two halves, and keep the least
//! ```

use packmat_simd::{Extras, Kernel, MAX_LANES, Simd};

use super::groups::{Chosen, GROUPS, Grids, Groups, Trial, inverses};
use crate::ggml::lattice::Lattice;
use crate::ggml::lattice::grids::Grid;

/// The values whose signs are stored together.
pub(super) const RUN_LEN: usize = 8;
/// The lowest bits of a cost are replaced by the entry's index, so that one minimum finds both.
const INDEX_MASK: u32 = 1023;
/// A magnitude beyond this many scales counts as that, which keeps all costs finite.
const FAR: f32 = 1e6;
/// The minima that are taken side by side, so that none waits for the one before.
const CHAINS: usize = 4;
const SIGN_BIT: u32 = 1 << 31;

/// As the other types' `TryGrids`.
pub(super) struct TryLattice<'a> {
    pub(super) groups: &'a Groups<'a>,
    pub(super) grids: &'a Grids,
    pub(super) lattice: &'a Lattice,
    pub(super) chosen: &'a mut Chosen,
}

/// What each form of an entry's first half costs, and each form of its second half.
type HalfCosts<S> = [[<S as Simd>::F32; 256]; 2];

impl Kernel for TryLattice<'_> {
    type Output = Trial;
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) -> Trial {
        let inverses = inverses(&self.grids.scales);
        let mut half_costs: HalfCosts<S> = [[s.splat(0.0); 256]; 2];
        let mut trial = Trial::default();
        for lane in (0..GROUPS).step_by(S::LANES) {
            let scale = s.load(&self.grids.scales[lane..]);
            let inverse = s.load(&inverses[lane..]);
            let mut sums = [s.splat(0.0); 5];
            for first in (0..self.groups.layout.group_len).step_by(RUN_LEN) {
                self.choose_levels(s, first, lane, inverse, &mut half_costs);
                for index in first..first + RUN_LEN {
                    let value = s.load(&self.groups.values[index][lane..]);
                    let offset = self.groups.shares_of(s, index, &self.chosen.errors, lane);
                    let level = s.load(&self.chosen.levels[index][lane..]);
                    let error = s.sub(value, s.mul(scale, level));
                    s.store(error, &mut self.chosen.errors[index][lane..]);
                    let weight = s.load(&self.groups.weights[index][lane..]);
                    Trial::add::<S, false>(s, &mut sums, weight, s.add(error, offset), level);
                }
            }
            trial.store(s, sums, lane);
        }
        trial
    }
}

impl TryLattice<'_> {
    /// For the run from value `first` on, and the groups from `lane` on.
    #[inline(always)]
    fn choose_levels<S: Simd>(
        &mut self,
        s: S,
        first: usize,
        lane: usize,
        inverse: S::F32,
        half_costs: &mut HalfCosts<S>,
    ) {
        let mut weights = [s.splat(0.0); RUN_LEN];
        let mut signs = [s.splat_u32(0); RUN_LEN];
        let mut magnitudes = weights;
        for at in 0..RUN_LEN {
            let index = first + at;
            // Each value's aim assumes that those before it in the run meet theirs.
            let offset = self.groups.shares_of(s, index, &self.chosen.errors, lane);
            s.store(s.sub(s.splat(0.0), offset), &mut self.chosen.errors[index][lane..]);
            let aim = s.mul(s.add(s.load(&self.groups.values[index][lane..]), offset), inverse);
            weights[at] = s.load(&self.groups.weights[index][lane..]);
            signs[at] = s.and(s.as_int(aim), s.splat_u32(SIGN_BIT));
            magnitudes[at] = s.min(s.abs(aim), s.splat(FAR));
        }
        if self.lattice.has_even_signs() {
            make_signs_even(s, &weights, &mut signs, &mut magnitudes);
        }

        let grid = &self.lattice.grid;
        for start in (0..RUN_LEN).step_by(grid.entry_len) {
            let half_len = grid.entry_len / 2;
            for half in 0..2 {
                let own = start + half * half_len..start + (half + 1) * half_len;
                cost_forms(s, grid, &weights[own.clone()], &magnitudes[own], &mut half_costs[half]);
            }
            let mut indices = [0u32; MAX_LANES];
            s.store_int(cheapest_entry(s, grid, half_costs), &mut indices);
            for (lane, &entry) in (lane..).zip(&indices[..S::LANES]) {
                for (index, level) in (first + start..).zip(grid.magnitudes(entry as usize)) {
                    self.chosen.entries[index][lane] = entry as u16;
                    self.chosen.levels[index][lane] = level;
                }
            }
        }
        for at in 0..RUN_LEN {
            let levels = &mut self.chosen.levels[first + at][lane..];
            s.store(s.as_f32(s.xor(s.as_int(s.load(levels)), signs[at])), levels);
        }
    }
}

/// Where the number of minus signs is odd, gives the wrong sign to the value that minds it least. Its
/// magnitude then counts as negative.
#[inline(always)]
fn make_signs_even<S: Simd>(
    s: S,
    weights: &[S::F32; RUN_LEN],
    signs: &mut [S::Int; RUN_LEN],
    magnitudes: &mut [S::F32; RUN_LEN],
) {
    let mut parity = s.splat_u32(0);
    let mut harms = *weights;
    let mut least = s.splat(f32::INFINITY);
    for at in 0..RUN_LEN {
        parity = s.xor(parity, signs[at]);
        harms[at] = s.mul(weights[at], magnitudes[at]);
        least = s.min(least, harms[at]);
    }
    for at in 0..RUN_LEN {
        let flip = s.select(s.less(least, harms[at]), s.splat_u32(0), parity);
        signs[at] = s.xor(signs[at], flip);
        magnitudes[at] = s.as_f32(s.xor(s.as_int(magnitudes[at]), flip));
        parity = s.xor(parity, flip);
    }
}

/// Fills in what each form of half an entry costs. A form is a byte with a digit for each value.
#[inline(always)]
fn cost_forms<S: Simd>(
    s: S,
    grid: &Grid,
    weights: &[S::F32],
    magnitudes: &[S::F32],
    costs: &mut [S::F32; 256],
) {
    let digit_bits = 8 / weights.len();
    let digits = grid.digit_count();
    let mut forms = [0u8; 81];
    let mut known = 1;
    costs[0] = s.splat(0.0);
    for at in 0..weights.len() {
        // The digit 0 leaves each form where it is, and so comes last.
        for digit in (0..digits).rev() {
            let miss = s.sub(magnitudes[at], s.splat(grid.magnitude_of_digit(digit)));
            let cost = s.mul(weights[at], s.mul(miss, miss));
            for shorter in 0..known {
                let form = forms[shorter] | (digit << (at * digit_bits)) as u8;
                costs[usize::from(form)] = s.add(costs[usize::from(forms[shorter])], cost);
                forms[digit * known + shorter] = form;
            }
        }
        known *= digits;
    }
}

#[inline(always)]
fn cheapest_entry<S: Simd>(s: S, grid: &Grid, half_costs: &HalfCosts<S>) -> S::Int {
    let [firsts, seconds] = grid.forms();
    let mut least = [s.splat(f32::MAX); CHAINS];
    let mut index = s.splat_u32(0);
    for (firsts, seconds) in
        firsts.as_chunks::<CHAINS>().0.iter().zip(seconds.as_chunks::<CHAINS>().0)
    {
        for chain in 0..CHAINS {
            let [first, second] = [usize::from(firsts[chain]), usize::from(seconds[chain])];
            let cost = s.as_int(s.add(half_costs[0][first], half_costs[1][second]));
            let keyed = s.or(s.and(cost, s.splat_u32(!INDEX_MASK)), index);
            least[chain] = s.min(least[chain], s.as_f32(keyed));
            index = s.add_i32(index, s.splat_u32(1));
        }
    }
    let least = s.min(s.min(least[0], least[1]), s.min(least[2], least[3]));
    s.and(s.as_int(least), s.splat_u32(firsts.len() as u32 - 1))
}
