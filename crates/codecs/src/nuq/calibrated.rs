//! NUQ that minimises the error of a matrix's outputs, not of its weights.
//!
//! The [feedback](crate::feedback) makes up for a part of each column's rounding error. What is
//! left of it weights the clustering.

use packmat_simd::Target;

use super::fit::Fitter;
use super::{Assign, CENTRES, GROUP, GROUP_BYTES, Table, nearest_index};
use crate::feedback::LevelChooser;
use crate::{Codec, Error, InputStatistics, Stream, largest_magnitude, sfp};

impl InputStatistics {
    /// As [`Codec::encode`] with [`Codec::Nuq`], for whole rows. The result is an ordinary stream.
    ///
    /// # Errors
    ///
    /// It fails as that does, and unless the rows are as long as the statistics say.
    pub fn encode_nuq(
        &self,
        target: Target,
        rows: &[f32],
        scale: f32,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let factor = Codec::Nuq.factor(scale)?;
        Stream::new(Codec::Nuq, out, rows.len())?;
        Error::check_rows(self.cols(), rows.len())?;
        sfp::check_range(rows, factor, largest_magnitude(target, rows)? * factor.abs())?;
        let mut fitter = Fitter::new(target);
        let piece = self.piece_len().max(GROUP);
        for (rows, out) in rows.chunks(piece).zip(out.chunks_mut(Codec::Nuq.stream_bytes(piece))) {
            let values: Vec<f32> = rows.iter().map(|value| value * factor).collect();
            let importance = self.importance(values.len());
            let groups = values.chunks(GROUP).zip(importance.chunks(GROUP));
            let tables: Vec<Table> = groups.map(|(x, weights)| fitter.fit(x, weights)).collect();
            let mut rounding = Rounding {
                values: &values,
                thresholds: tables.iter().map(|table| table.thresholds()).collect(),
                indices: vec![[0; GROUP]; tables.len()],
                tables: &tables,
            };
            self.round(target, values.len(), &mut rounding);
            for ((table, indices), out) in
                tables.iter().zip(&rounding.indices).zip(out.chunks_mut(GROUP_BYTES))
            {
                table.write_group(indices, out);
            }
        }
        Ok(())
    }
}

struct Rounding<'a> {
    values: &'a [f32],
    tables: &'a [Table],
    thresholds: Vec<[f32; CENTRES - 1]>,
    indices: Vec<[u8; GROUP]>,
}

impl LevelChooser for Rounding<'_> {
    #[inline(always)]
    fn round(&mut self, at: usize, offset: f32) -> f32 {
        let group = at / GROUP;
        let index = nearest_index(&self.thresholds[group], self.values[at] + offset);
        self.indices[group][at % GROUP] = index;
        self.values[at] - sfp::value(self.tables[group].centres[usize::from(index) % CENTRES])
    }

    fn round_each(&mut self, target: Target) {
        let groups = self.tables.iter().zip(self.values.chunks(GROUP));
        for ((&table, values), indices) in groups.zip(&mut self.indices) {
            target.run(Assign { table, values, indices });
        }
    }
}
