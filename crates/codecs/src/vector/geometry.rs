//! Where a codec's values lie in its bytes.

/// The most bytes in a [`Frame`], of any codec on any target.
pub const MAX_FRAME_BYTES: usize = 256;
/// The most values in a [`Frame`], of any codec on any target.
pub const MAX_FRAME_LEN: usize = 256;

/// The size of a codec's groups. Build it in a constant, so that a bad one does not compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    group_len: usize,
    group_bytes: usize,
    /// If the last group may be cut short: the bytes before its values.
    header_bytes: Option<usize>,
}

/// What a decoder is shown at a time: one group, or as many small ones as fill a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Its values.
    pub len: usize,
    /// Its bytes.
    pub bytes: usize,
    /// Its blocks.
    pub blocks: usize,
    /// Its groups.
    pub groups: usize,
}

impl Geometry {
    /// Groups that are always whole, with their bytes in any arrangement.
    pub const fn whole_groups(group_len: usize, group_bytes: usize) -> Self {
        // Then a group is a whole number of blocks, or a block of groups, on every target.
        assert!(group_len.is_power_of_two(), "a group's length must be a power of two");
        let geometry = Self { group_len, group_bytes, header_bytes: None };
        let widest = geometry.frame(packmat_simd::MAX_LANES);
        assert!(widest.len <= MAX_FRAME_LEN, "a frame has too many values for the buffers");
        assert!(widest.bytes <= MAX_FRAME_BYTES, "a frame has too many bytes for the buffers");
        assert!(group_bytes > 0);
        geometry
    }

    /// Groups of a header and then the values, of which the last group may have fewer.
    pub const fn header_first(header_bytes: usize, group_len: usize, value_bits: usize) -> Self {
        assert!((group_len * value_bits).is_multiple_of(8), "a group must be whole bytes");
        let group_bytes = header_bytes + group_len * value_bits / 8;
        Self { header_bytes: Some(header_bytes), ..Self::whole_groups(group_len, group_bytes) }
    }

    /// The values in a group; 1 if each stands alone.
    #[inline(always)]
    pub const fn group_len(self) -> usize {
        self.group_len
    }

    /// The bytes of a whole group.
    #[inline(always)]
    pub const fn group_bytes(self) -> usize {
        self.group_bytes
    }

    /// The offset of the group that holds the value at `position`.
    #[inline(always)]
    pub const fn group_offset(self, position: usize) -> usize {
        (position >> self.group_len.trailing_zeros()) * self.group_bytes
    }

    /// Where in its group the value at `position` lies.
    #[inline(always)]
    pub const fn place_in_group(self, position: usize) -> usize {
        position & (self.group_len - 1)
    }

    /// The frame on a target with vectors of `lanes`.
    #[inline(always)]
    pub const fn frame(self, lanes: usize) -> Frame {
        let block = 4 * lanes;
        let len = if self.group_len > block { self.group_len } else { block };
        let groups = len / self.group_len;
        Frame { len, bytes: groups * self.group_bytes, blocks: len / block, groups }
    }

    /// The size of a stream of `values` values, or `usize::MAX` if that overflows.
    #[inline]
    pub fn stream_bytes(self, values: usize) -> usize {
        let rest = self.place_in_group(values);
        let last = match self.header_bytes {
            _ if rest == 0 => 0,
            Some(header) => header + (rest * (self.group_bytes - header)).div_ceil(self.group_len),
            None => self.group_bytes,
        };
        (values / self.group_len).saturating_mul(self.group_bytes).saturating_add(last)
    }
}
