//! What the products with trellis-coded weights and with ggml's types have in common. Both multiply
//! bytes only, and write each input as *planes* of them.

/// Writing an input value as planes takes about as long as this many products of bytes.
pub(crate) const WORK_PER_VALUE: usize = 16;

/// Whether it pays to multiply weights as they are unpacked. With few and short registers, it is as
/// fast to unpack them into the cache first.
pub(crate) const fn has_room_to_fuse(lanes: usize, registers: usize) -> bool {
    lanes * registers >= 128
}

/// One result for an input that planes cannot hold.
pub(crate) fn dot_in_f64(weights: &[f32], x: &[f32]) -> f32 {
    weights.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>() as f32
}
