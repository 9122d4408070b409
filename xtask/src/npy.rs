//! Small NumPy files, as inputs for the command.

/// The bytes before the values, in these files and in those that the command writes for small shapes.
pub(crate) const HEADER_BYTES: usize = 128;

/// `shape` is a Python tuple.
pub(crate) fn of_f32(shape: &str, values: &[f32]) -> Vec<u8> {
    const MAGIC_AND_LENGTH: &[u8] = b"\x93NUMPY\x01\x00\x76\x00";
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}");
    let header = format!("{fields:0$}\n", HEADER_BYTES - MAGIC_AND_LENGTH.len() - 1);
    let values = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    [MAGIC_AND_LENGTH, header.as_bytes(), &values].concat()
}
