//! One layer: its type, its quantization and its layout.

use std::ops::RangeInclusive;

use packmat_relayout::{ElementSize, Layout, MAX_REGIONS, Plan, Quantization, Slice, TileMaps};
use packmat_tensor::{Buffer, DType, Shape, Tensor};

use super::flatbuffer::Table;
use super::{damaged, schema};
use crate::Error;

/// The type of a layer's elements on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    /// Unsigned bytes.
    FixedPoint8 = 0,
    /// Unsigned 16-bit integers.
    FixedPoint16 = 1,
    /// 32-bit integers. As in libedgetpu, their sign is not flipped.
    SignedFixedPoint32 = 2,
    /// bf16.
    Bfloat = 3,
    /// f16.
    Half = 4,
    /// f32.
    Single = 5,
    /// Signed bytes, which the device holds with 128 added.
    SignedFixedPoint8 = 8,
    /// Signed 16-bit integers, which the device holds with 32,768 added.
    SignedFixedPoint16 = 9,
}

impl DataType {
    fn from_number(number: i16) -> Option<Self> {
        use DataType::*;
        let all = [
            FixedPoint8,
            FixedPoint16,
            SignedFixedPoint32,
            Bfloat,
            Half,
            Single,
            SignedFixedPoint8,
            SignedFixedPoint16,
        ];
        all.into_iter().find(|&known| known as i16 == number)
    }

    /// The type of the dense tensor.
    pub fn dtype(self) -> DType {
        match self {
            Self::FixedPoint8 => DType::UInt8,
            Self::FixedPoint16 => DType::UInt16,
            Self::SignedFixedPoint32 => DType::Int32,
            Self::Bfloat => DType::Bf16,
            Self::Half => DType::F16,
            Self::Single => DType::F32,
            Self::SignedFixedPoint8 => DType::Int8,
            Self::SignedFixedPoint16 => DType::Int16,
        }
    }

    fn bias(self) -> i64 {
        match self {
            Self::SignedFixedPoint8 => 1 << 7,
            Self::SignedFixedPoint16 => 1 << 15,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Input,
    Output,
}

/// An input or an output of an operator.
#[derive(Clone, Debug)]
pub struct Layer {
    name: String,
    data_type: DataType,
    quantization: Quantization,
    shape: Shape,
    layout: Layout,
    plan: Plan,
}

fn read_bounds(shape: &Table<'_>) -> Result<Vec<RangeInclusive<i32>>, Error> {
    let pairs = shape.vector::<[i32; 2]>(schema::shape::BOUNDS)?;
    Ok(pairs.into_iter().map(|[start, end]| start..=end).collect())
}

fn size(number: i32) -> Result<usize, Error> {
    number.try_into().map_err(|_| damaged(format!("a size or an offset is {number}")))
}

impl Layer {
    pub(super) fn read(table: &Table<'_>, direction: Direction) -> Result<Self, Error> {
        let name = String::from_utf8_lossy(&table.vector::<u8>(schema::layer::NAME)?).into_owned();
        Self::read_named(name.clone(), table, direction).map_err(|error| error.in_tensor(&name))
    }

    fn read_named(name: String, table: &Table<'_>, direction: Direction) -> Result<Self, Error> {
        let number = table.scalar(schema::layer::DATA_TYPE, 0)?;
        let data_type = DataType::from_number(number)
            .ok_or_else(|| Error::unsupported(format!("its data type {number} is unknown")))?;
        let (zero_point, scale) = match table.table(schema::layer::NUMERICS)? {
            Some(numerics) => (
                numerics.scalar(schema::numerics::ZERO_POINT, 0i32)?,
                numerics.scalar(schema::numerics::SCALE, 0.0)?,
            ),
            None => (0, 0.0),
        };
        let quantization =
            Quantization { zero_point: i64::from(zero_point) - data_type.bias(), scale };

        let read_size = |slot| table.scalar(slot, 0).and_then(size);
        let padded = read_size(schema::layer::PADDED_BYTES)?;
        let [y, x, z] = [schema::layer::Y, schema::layer::X, schema::layer::Z].map(read_size);
        let pixels = Shape::new([y?, x?, z?])?;
        let executions = size(table.scalar(schema::layer::EXECUTIONS, 1)?)?;
        let bounds = table.table(schema::layer::SHAPE)?.as_ref().map(read_bounds).transpose()?;
        let length = |axis: &RangeInclusive<i32>| {
            (i64::from(*axis.end()) - i64::from(*axis.start()) + 1).try_into().unwrap_or(0)
        };
        let mut dims: Vec<usize> =
            bounds.as_ref().map_or(pixels.to_vec(), |bounds| bounds.iter().map(length).collect());
        let count = Shape::new(&dims)?.count();

        let element = ElementSize::new(data_type.dtype().size_of(1)).map_err(damaged)?;
        let output = output_details(table, direction)?;
        let part = |slot| output.map_or(Ok(None), |output| output.table(slot));
        let maps = part(schema::output::TILE_MAPS)?;
        let slices = part(schema::output::SLICES)?;
        let layout = match (slices, maps) {
            (Some(slices), _) => {
                let bounds = bounds.ok_or_else(|| damaged("it has slices but no shape"))?;
                Layout::sliced(&bounds, &read_slices(&slices)?, element, padded)
            }
            (None, Some(maps)) => read_tiles(&maps, &pixels, element, padded)?,
            (None, None) if direction == Direction::Input || pixels[..2] == [1, 1] => {
                Layout::strided(&[count], &[1], 0, element, padded)
            }
            (None, None) => return Err(damaged("it has neither tile maps nor slices")),
        };
        let layout = layout.and_then(|layout| layout.repeated(executions)).map_err(damaged)?;
        if count == 0
            || layout.shape().count() != count
            || layout.dense_bytes() > layout.padded_bytes()
        {
            return Err(damaged(format!(
                "its shape {dims:?} does not fit its dimensions {pixels} and its {padded} bytes"
            )));
        }
        if executions > 1 {
            dims.insert(0, executions);
        }
        table.budget.spend(LAYER_BYTES)?;
        let plan = layout.plan().flip_sign(data_type.bias() != 0);
        Ok(Self { name, data_type, quantization, shape: Shape::new(dims)?, layout, plan })
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// What the dense tensor's elements stand for. For signed types the zero point has been
    /// corrected like the elements, so it is the TensorFlow Lite tensor's.
    pub fn quantization(&self) -> Quantization {
        self.quantization
    }

    /// The dense shape: the layer's own if it has one, or else `[y, x, z]`. If the layer runs
    /// several times per inference, their number comes first.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Where the elements lie in the device's buffer.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Copies between the device's buffer and the dense tensor, correcting the sign, without allocating.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The dense tensor in an output buffer.
    ///
    /// # Errors
    ///
    /// It fails unless `padded` has the layout's padded size.
    pub fn to_tensor(&self, padded: &[u8]) -> Result<Tensor, Error> {
        let mut dense = self.buffer_for(padded, self.layout.dense_bytes())?;
        self.plan.to_dense(padded, &mut dense).map_err(Error::invalid)?;
        Tensor::new(self.data_type.dtype(), &self.shape, dense.into())
    }

    /// The real values in an output buffer, as f32. Float layers are only widened.
    ///
    /// # Errors
    ///
    /// It fails unless `padded` has the layout's padded size.
    pub fn dequantize(&self, padded: &[u8]) -> Result<Tensor, Error> {
        let dtype = self.data_type.dtype();
        let quantization = if dtype.codec().is_some() {
            Quantization { zero_point: 0, scale: 1.0 }
        } else {
            self.quantization
        };
        let mut dense = self.buffer_for(padded, 4 * self.shape.count())?;
        self.plan
            .dequantize(padded, dtype, quantization, bytemuck::cast_slice_mut(&mut dense))
            .map_err(Error::invalid)?;
        Tensor::new(DType::F32, &self.shape, dense.into())
    }

    /// A new, aligned input buffer from values of the dense or of the padded size.
    ///
    /// # Errors
    ///
    /// It fails if `values` has neither size, or if there is not enough memory.
    pub fn prepare_input(&self, values: &[u8]) -> Result<Buffer, Error> {
        let dense_bytes = self.layout.dense_bytes();
        let padded_bytes = self.layout.padded_bytes();
        if values.len() != dense_bytes {
            let mut dense = self.buffer_for(values, dense_bytes)?;
            self.layout.plan().to_dense(values, &mut dense).map_err(Error::invalid)?;
            return self.prepare_input(&dense);
        }
        let mut padded = Buffer::zeroed(padded_bytes)?;
        self.plan.to_padded(values, &mut padded).map_err(Error::invalid)?;
        Ok(padded)
    }

    /// Allocates only once the caller's buffer has shown that the layer is as large as it says.
    fn buffer_for(&self, padded: &[u8], len: usize) -> Result<Buffer, Error> {
        if padded.len() != self.layout.padded_bytes() {
            let message = format!(
                "its buffer has {} bytes with padding, not {}",
                self.layout.padded_bytes(),
                padded.len()
            );
            return Err(Error::invalid(message).in_tensor(&self.name));
        }
        Buffer::zeroed(len)
    }
}

/// About what a layer takes in memory, and what each region of its layout adds.
const LAYER_BYTES: usize = 1024;
const REGION_BYTES: usize = 512;

fn output_details<'a>(layer: &Table<'a>, direction: Direction) -> Result<Option<Table<'a>>, Error> {
    const OUTPUT: u8 = 1;
    let is_output = direction == Direction::Output
        && layer.scalar(schema::layer::DETAILS_KIND, 0).is_ok_and(|kind: u8| kind == OUTPUT);
    Ok(layer.table(schema::layer::DETAILS)?.filter(|_| is_output))
}

fn read_tiles(
    maps: &Table<'_>,
    pixels: &Shape,
    element: ElementSize,
    padded: usize,
) -> Result<Result<Layout, packmat_relayout::Error>, Error> {
    let budget = maps.budget;
    let maps = TileMaps {
        y_tile: &maps.vector(schema::tile_maps::Y_TILE)?,
        x_tile: &maps.vector(schema::tile_maps::X_TILE)?,
        tile_offset: &maps.vector(schema::tile_maps::TILE_OFFSET)?,
        x_offset: &maps.vector(schema::tile_maps::X_OFFSET)?,
        y_local: &maps.vector(schema::tile_maps::Y_LOCAL)?,
        row_size: &maps.vector(schema::tile_maps::ROW_SIZE)?,
    };
    if [maps.y_tile.len(), maps.x_tile.len()] != pixels[..2] {
        return Err(damaged(format!("its tile maps do not fit its dimensions {pixels}")));
    }
    budget.spend((pixels[0] * pixels[1]).min(MAX_REGIONS) * REGION_BYTES / 8)?;
    Ok(Layout::tiled(maps, pixels[2], element, padded))
}

fn read_slices(info: &Table<'_>) -> Result<Vec<Slice>, Error> {
    let layouts = info.tables(schema::slices::LAYOUTS)?;
    let offsets = info.vector::<i32>(schema::slices::OFFSETS)?;
    if layouts.len() != offsets.len() {
        return Err(damaged(format!(
            "it has {} slices and {} offsets",
            layouts.len(),
            offsets.len()
        )));
    }
    // Every pair of slices is checked for overlap.
    info.budget.spend(layouts.len().saturating_mul(layouts.len() + REGION_BYTES))?;
    let slice = |(layout, offset): (&Table<'_>, i32)| {
        let strides = layout.vector::<i32>(schema::slice::STRIDES)?;
        let shape = layout.table(schema::slice::SHAPE)?;
        Ok(Slice {
            bounds: shape.as_ref().map_or(Ok(Vec::new()), read_bounds)?,
            strides: strides.into_iter().map(size).collect::<Result<_, _>>()?,
            offset: size(offset)?,
        })
    };
    layouts.iter().zip(offsets).map(slice).collect()
}
