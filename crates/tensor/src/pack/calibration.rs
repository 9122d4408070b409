//! Input statistics for the matrices of a model.

use super::moments::Moments;
use crate::{Entry, Error, Store};

/// Statistics that make `nuq`, the trellis codecs and ggml's types more accurate, under the names of
/// the matrices that they describe.
///
/// For a matrix of `cols` columns, the tensor is the mean of `x·xᵀ` over its inputs, `[cols, cols]`,
/// or only the diagonal of that, `[cols]`. A matrix with the same inputs as another may instead have a
/// metadata entry whose value is the other's name.
///
/// A stack of experts may have statistics for each: `[experts, cols, cols]`, or the diagonals one after
/// another. Experts that are tensors of their own, such as `mlp.experts.7.up_proj.weight`, are also found in
/// such a stack under their name without the number.
///
/// A matrix `NAME` may also have the scalar `NAME.sensitivity`, for
/// [`PackOptions::bits`](crate::PackOptions::bits), and a stack one for each expert. It is the harm that a
/// squared error of 1, spread over the matrix's outputs for each input, does to the model.
///
/// ```
/// use packmat_tensor::{Calibration, Entry, PackOptions, Store, Tensor, Trellis, pack};
///
/// let weights = Vec::from_iter((0..16 * 64).map(|i| (i as f32).sin()));
/// let weights = Tensor::from_values([16, 64], weights)?;
/// let model = Store::default().with_entries([Entry::new("up", weights)])?;
/// let mean_squares = Entry::new("up", Tensor::from_values([64], vec![1.0f32; 64])?);
/// let calibration = Calibration::new(Store::default().with_entries([mean_squares])?);
///
/// let options = PackOptions::default().codec(Trellis::Tcq4).calibration(calibration);
/// assert!(pack(&model, std::io::sink(), &options, &())?.uncalibrated.is_empty());
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Calibration(Store);

impl Calibration {
    /// Takes the statistics from an open file. Each is checked when it is used.
    pub fn new(statistics: Store) -> Self {
        Self(statistics)
    }

    /// For the name of an expert that is a tensor of its own, that of its stack and its number there.
    #[doc(hidden)]
    pub fn stack_of(name: &str) -> Option<(String, usize)> {
        let (block, rest) = name.split_once(".experts.")?;
        let (number, matrix) = rest.split_once('.')?;
        Some((format!("{block}.experts.{matrix}"), number.parse().ok()?))
    }

    pub(crate) fn has_sensitivities(&self) -> bool {
        self.0.entries().iter().any(|entry| entry.name.ends_with(".sensitivity"))
    }

    pub(crate) fn alias(&mut self, name: &str, described_as: &str) {
        if let Some(found) = self.locate(described_as, "").map(|(found, _)| found.name.to_string())
        {
            self.0.metadata_mut().insert(name.into(), found);
        }
    }

    /// The tensor that has the moments of a matrix's inputs, and the matrix's number if it is one expert
    /// of that. A stack of `[experts, in, out]` has none, since its rows do not run along its inputs.
    pub(crate) fn find(&self, matrix: &Entry) -> Option<(&Entry, Option<usize>)> {
        self.locate(&matrix.name, "").filter(|_| !matrix.has_inputs_first())
    }

    /// The tensor `name` with a `suffix`, or else that of its stack and its number there.
    fn locate(&self, name: &str, suffix: &str) -> Option<(&Entry, Option<usize>)> {
        let named = |name: &str| {
            let name = format!("{name}{suffix}");
            self.0.get(&name).ok().or_else(|| self.0.get(self.0.metadata().get(&name)?).ok())
        };
        named(name).map(|found| (found, None)).or_else(|| {
            let (stack, expert) = Self::stack_of(name)?;
            Some((named(&stack)?, Some(expert)))
        })
    }

    pub(crate) fn moments(&self, matrix: &Entry) -> Result<Option<Moments<'_>>, Error> {
        let found = self.find(matrix).filter(|_| matrix.shape.count() > 0);
        found.map(|(found, expert)| Moments::new(found, matrix, expert)).transpose()
    }

    /// That of a whole stack is the mean of its experts'.
    pub(crate) fn sensitivity(&self, matrix: &Entry) -> Result<Option<f64>, Error> {
        let Some((found, expert)) = self.locate(&matrix.name, ".sensitivity") else {
            return Ok(None);
        };
        let own = match (&found.shape[..], expert, &matrix.shape[..]) {
            (&[count], Some(expert), _) if expert < count => expert..expert + 1,
            (&[count @ (1..)], None, &[experts, _, _]) if count == experts => 0..count,
            _ => found.expect_shape([]).map(|_| 0..1)?,
        };
        let own = &found.to_f32()?[own];
        match own.iter().find(|sensitivity| !(0.0..f32::INFINITY).contains(sensitivity)) {
            Some(other) => Err(found.locate(Error::invalid(format!("{other} is no sensitivity")))),
            None => Ok(Some(own.iter().copied().map(f64::from).sum::<f64>() / own.len() as f64)),
        }
    }
}
