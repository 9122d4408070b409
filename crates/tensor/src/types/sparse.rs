//! Tensors that list only some of their values.

use std::sync::Arc;

use crate::types::storage::view;
use crate::{Buffer, Bytes, DType, Element, Error, Shape, Storage, Tensor};

/// Values in any order, each with its index in the dense row-major flattening. All others are zero.
///
/// ```
/// use packmat_tensor::{SparseTensor, Tensor};
///
/// let sparse = SparseTensor::from_dense(&Tensor::from_values([2, 2], vec![0, 0, 7, 0])?)?;
/// assert_eq!(Vec::from_iter(sparse.pairs::<i32>()?), [(2, 7)]);
/// # Ok::<(), packmat_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SparseTensor<S = Bytes> {
    shape: Shape,
    indices: Tensor<S>,
    values: Tensor<S>,
    /// The positions by rising index, unless they are stored that way.
    order: Option<Arc<[usize]>>,
}

impl<S: Storage> SparseTensor<S> {
    /// A tensor with `values` at `indices`.
    ///
    /// # Errors
    ///
    /// It fails unless `indices`, a `uint64` vector, are inside the shape and distinct, and
    /// `values` are as many plain numbers.
    pub fn new(
        shape: impl AsRef<[usize]>,
        indices: Tensor<S>,
        values: Tensor<S>,
    ) -> Result<Self, Error> {
        let shape = Shape::new(shape)?;
        value_size(values.dtype(), values.scale())?;
        let list = indices.values::<u64>()?;
        if list.len() != values.shape().count() {
            return Err(Error::invalid(format!(
                "its indices and its values differ in number: {} and {}",
                list.len(),
                values.shape().count()
            )));
        }
        if let Some(index) = list.iter().find(|&&index| index >= shape.count() as u64) {
            return Err(Error::invalid(format!("the index {index} is outside the shape {shape}")));
        }
        let mut order = None;
        if !list.is_sorted_by(|a, b| a < b) {
            let mut positions: Vec<usize> = (0..list.len()).collect();
            positions.sort_unstable_by_key(|&position| list[position]);
            if let Some(pair) = positions.windows(2).find(|pair| list[pair[0]] == list[pair[1]]) {
                return Err(Error::invalid(format!("the index {} occurs twice", list[pair[0]])));
            }
            order = Some(positions.into());
        }
        Ok(Self { shape, indices, values, order })
    }

    /// The dense shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }

    /// The dense index of each stored value.
    pub fn indices(&self) -> &[u64] {
        view(self.indices.bytes())
    }

    /// The stored values.
    pub fn values(&self) -> &Tensor<S> {
        &self.values
    }

    /// Each stored value with its dense index, as [`Tensor::pairs`] gives them.
    ///
    /// # Errors
    ///
    /// It fails if the values have another type.
    pub fn pairs<T: Element>(&self) -> Result<impl ExactSizeIterator<Item = (usize, T)>, Error> {
        Ok(self
            .indices()
            .iter()
            .map(|&index| index as usize)
            .zip(self.values.values()?.iter().copied()))
    }

    /// The same values with the zeros filled in.
    ///
    /// # Errors
    ///
    /// It fails if there is not enough memory.
    pub fn to_dense(&self) -> Result<Tensor, Error> {
        let mut dense = Buffer::zeroed(self.dtype().size_of(self.shape.count()))?;
        self.read_dense(0, &mut dense);
        Tensor::new(self.dtype(), &self.shape, dense.into())
    }

    /// The same tensor in storage that can be cloned. Nothing is copied.
    pub fn into_shared(self) -> SparseTensor
    where
        S: Send + Sync + 'static,
    {
        let indices = self.indices.into_shared();
        let values = self.values.into_shared();
        SparseTensor { shape: self.shape, indices, values, order: self.order }
    }

    /// Fills `out` with the dense bytes from value `start` on.
    pub(crate) fn read_dense(&self, start: usize, out: &mut [u8]) {
        let indices = self.indices();
        let values = self.values.bytes();
        let size = self.dtype().size_of(1);
        let before = |index: u64| index < start as u64;
        let first = match &self.order {
            Some(order) => order.partition_point(|&position| before(indices[position])),
            None => indices.partition_point(|&index| before(index)),
        };
        out.fill(0);
        for rank in first..indices.len() {
            let position = self.order.as_ref().map_or(rank, |order| order[rank]);
            let Some(to) = out.chunks_exact_mut(size).nth(indices[position] as usize - start)
            else {
                break;
            };
            to.copy_from_slice(&values[position * size..][..size]);
        }
    }
}

impl SparseTensor {
    /// Keeps the values of `dense` that have any bit set, so -0.0 too.
    ///
    /// # Errors
    ///
    /// It fails unless the values are plain numbers of whole bytes, without a scale.
    pub fn from_dense(dense: &Tensor<impl Storage>) -> Result<Self, Error> {
        let mut indices = Vec::new();
        let mut values = Vec::new();
        for (index, value) in
            dense.bytes().chunks(value_size(dense.dtype(), dense.scale())?).enumerate()
        {
            if value.iter().any(|&byte| byte != 0) {
                indices.push(index as u64);
                values.extend(value);
            }
        }
        let values = Tensor::new(dense.dtype(), [indices.len()], Buffer::copy_of(&values)?.into())?;
        Self::new(
            dense.shape(),
            Tensor::from_values([indices.len()], indices)?.into_shared(),
            values,
        )
    }
}

fn value_size(dtype: DType, scale: f32) -> Result<usize, Error> {
    let bits = dtype.bits().filter(|bits| bits % 8 == 0 && !dtype.is_compressed() && scale == 1.0);
    bits.map(|bits| bits / 8).ok_or_else(|| {
        Error::unsupported(format!("a sparse tensor cannot hold scaled or {dtype} values"))
    })
}
