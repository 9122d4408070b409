//! The numbers of the fields that are read, for each table of a model and of its Edge TPU package.

macro_rules! tables {
    ($($table:ident { $($field:ident = $slot:literal),+ })+) => {$(
        pub(super) mod $table {
            $(pub(in crate::edgetpu) const $field: usize = $slot;)+
        }
    )+};
}

tables! {
    model { OPERATOR_CODES = 1, SUBGRAPHS = 2 }
    operator_code { CUSTOM_CODE = 1 }
    subgraph { OPERATORS = 3 }
    operator { CODE_INDEX = 0, CUSTOM_OPTIONS = 5 }

    package { EXECUTABLES = 1, CHIP_ID = 5 }
    executables { SERIALIZED = 0 }
    executable { INPUTS = 8, OUTPUTS = 9, KIND = 13 }
    layer {
        NAME = 0, PADDED_BYTES = 1, Y = 2, X = 3, Z = 4, NUMERICS = 5, DATA_TYPE = 6,
        DETAILS_KIND = 7, DETAILS = 8, EXECUTIONS = 9, SHAPE = 11
    }
    numerics { ZERO_POINT = 0, SCALE = 1 }
    shape { BOUNDS = 0 }
    output { TILE_MAPS = 0, SLICES = 2 }
    tile_maps { Y_TILE = 0, X_TILE = 1, TILE_OFFSET = 2, X_OFFSET = 3, Y_LOCAL = 4, ROW_SIZE = 5 }
    slices { LAYOUTS = 0, OFFSETS = 1 }
    slice { SHAPE = 0, STRIDES = 1 }
}
