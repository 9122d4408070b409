//! The input and output layers of a model compiled for the Edge TPU.
//!
//! The device returns each output in padded tiles, and the compiled model says where every element
//! lies. This matches libedgetpu's results on buffers; nothing here has been run on a device.
//!
//! ```no_run
//! let operators = packmat_formats::edgetpu::read(&std::fs::read("model_edgetpu.tflite")?)?;
//! let real_values = operators[0].outputs[0].dequantize(&std::fs::read("output.bin")?)?;
//! # Ok::<(), packmat_formats::Error>(())
//! ```

mod flatbuffer;
mod flexbuffer;
mod layer;
mod schema;

use flatbuffer::{Budget, Table};
use layer::Direction;
pub use layer::{DataType, Layer};
pub use packmat_relayout::{Layout, Plan, Quantization};

use crate::{Error, Format};

/// One Edge TPU operator of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operator {
    /// Its inputs, in the order of its TensorFlow Lite tensors.
    pub inputs: Vec<Layer>,
    /// Its outputs. Recurrent state, which has no tensor, comes last.
    pub outputs: Vec<Layer>,
}

/// The Edge TPU operators in the bytes of a `*_edgetpu.tflite`, in order.
///
/// # Errors
///
/// It fails if the model is damaged, is not compiled for the Edge TPU, or is compiled for several
/// chips.
pub fn read(model: &[u8]) -> Result<Vec<Operator>, Error> {
    Format::Tflite.expect(model)?;
    let budget = Budget::for_file(model);
    let root = Table::root(model, &budget)?;
    let is_ours = |code: &Table<'_>| {
        Ok(code.bytes(schema::operator_code::CUSTOM_CODE)? == b"edgetpu-custom-op")
    };
    let codes = root.tables(schema::model::OPERATOR_CODES)?;
    let ours: Vec<bool> = codes.iter().map(is_ours).collect::<Result<_, Error>>()?;
    let mut operators = Vec::new();
    for subgraph in root.tables(schema::model::SUBGRAPHS)? {
        for operator in subgraph.tables(schema::subgraph::OPERATORS)? {
            let code = operator.scalar(schema::operator::CODE_INDEX, 0u32)? as usize;
            if *ours.get(code).ok_or_else(|| damaged("an operator has no code"))? {
                operators.push(read_operator(&operator)?);
            }
        }
    }
    if operators.is_empty() {
        return Err(Error::unsupported(
            "the model is not compiled for the Edge TPU; run edgetpu_compiler on it",
        ));
    }
    Ok(operators)
}

fn read_operator(operator: &Table<'_>) -> Result<Operator, Error> {
    let options = operator.bytes(schema::operator::CUSTOM_OPTIONS)?;
    let executable = choose_executable(options, operator.budget)?;
    let layers = |slot, direction| -> Result<Vec<Layer>, Error> {
        executable.tables(slot)?.iter().map(|table| Layer::read(table, direction)).collect()
    };
    Ok(Operator {
        inputs: layers(schema::executable::INPUTS, Direction::Input)?,
        outputs: layers(schema::executable::OUTPUTS, Direction::Output)?,
    })
}

fn choose_executable<'a>(options: &'a [u8], budget: &'a Budget) -> Result<Table<'a>, Error> {
    const STAND_ALONE: i16 = 0;
    const PARAMETER_CACHING: i16 = 1;
    const EXECUTION_ONLY: i16 = 2;

    let package = flexbuffer::string_in_map(options, b'4')?
        .filter(|package| package.get(4..8) == Some(b"DWN1"));
    let package = package.ok_or_else(|| {
        Error::unsupported("its Edge TPU package is damaged, or from a compiler too old to read")
    })?;
    let package = Table::root(package, budget)?;
    if package.scalar(schema::package::CHIP_ID, 0i32)? == -1 {
        return Err(Error::unsupported("it is compiled for several chips at once"));
    }
    let mut executables = Vec::new();
    let all = Table::root(package.bytes(schema::package::EXECUTABLES)?, budget)?;
    for bytes in all.strings(schema::executables::SERIALIZED)? {
        let executable = Table::root(bytes, budget)?;
        executables.push((executable.scalar(schema::executable::KIND, STAND_ALONE)?, executable));
    }
    executables.sort_by_key(|(kind, _)| *kind);
    match executables[..] {
        [(_, chosen)]
        | [(PARAMETER_CACHING, _), (EXECUTION_ONLY, chosen)]
        | [(STAND_ALONE, chosen), (PARAMETER_CACHING, _), (EXECUTION_ONLY, _)] => Ok(chosen),
        _ => Err(damaged("its executables are none, or of kinds that do not go together")),
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the model is damaged: {cause}"))
}

/// Reads a number at any alignment.
fn number<T: bytemuck::Pod>(buffer: &[u8], at: usize) -> Result<T, Error> {
    Ok(bytemuck::pod_read_unaligned(part(buffer, at, size_of::<T>())?))
}

fn part(buffer: &[u8], at: usize, len: usize) -> Result<&[u8], Error> {
    let part = buffer.get(at..).and_then(|rest| rest.get(..len));
    part.ok_or_else(|| {
        Error::invalid("the model is truncated or damaged: it points outside itself")
    })
}
