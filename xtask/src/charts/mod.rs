//! Charts as SVG.

pub(crate) mod bars;
pub(crate) mod scatter;

use std::fmt::Display;

/// A white picture with `elements` on it.
fn svg(width: impl Display, height: impl Display, elements: &str) -> String {
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{elements}</svg>
"#
    )
}
