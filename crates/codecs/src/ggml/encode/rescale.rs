//! Multiplying encoded blocks by a factor. Every type that is written has all its values in proportion to
//! one or two f16 numbers in each block, so no level changes.

use half::f16;

use crate::Error;
use crate::ggml::Ggml;
use crate::ggml::layout::{Half, Offsets, Scales};

impl Ggml {
    /// Multiplies the values of some whole `blocks` by `factor`, as nearly as f16 allows.
    #[doc(hidden)]
    pub fn rescale(self, blocks: &mut [u8], factor: f32) -> Result<(), Error> {
        self.check_written()?;
        let layout = self.layout()?;
        let (Scales::Half(scale) | Scales::Multiples { unit: Half::At(scale), .. }) = layout.scales
        else {
            unreachable!("no type with such scales is written")
        };
        let offset = match layout.offsets {
            Offsets::None => None,
            Offsets::Half(place) | Offsets::Multiples { unit: place } => Some(place),
        };
        let largest = f16::MAX.to_f32_const();
        for block in blocks.chunks_exact_mut(layout.block_bytes) {
            for place in [scale].into_iter().chain(offset) {
                let half = f16::from_le_bytes([block[place], block[place + 1]]).to_f32_const();
                let half = f16::from_f32_const((half * factor).clamp(-largest, largest));
                block[place..][..2].copy_from_slice(&half.to_le_bytes());
            }
        }
        Ok(())
    }
}
