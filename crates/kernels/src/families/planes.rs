//! What the products with trellis-coded weights and with ggml's types have in common. Both multiply
//! bytes only, and write each input as *planes* of them.

/// Whether it pays to multiply weights as they are unpacked. With few and short registers, it is as
/// fast to unpack them into the cache first.
pub(crate) const fn has_room_for_gemv(lanes: usize, registers: usize) -> bool {
    lanes * registers >= 128
}
