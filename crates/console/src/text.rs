//! Printing text that may come from any file.

use std::fmt::Write as _;
use std::io::Write as _;

/// Whether a terminal would obey `c`, or reorder the text around it.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

fn spelled_out(text: &str, must_be: impl Fn(char) -> bool) -> String {
    let mut result = String::with_capacity(text.len());
    for c in text.chars() {
        if must_be(c) { result.extend(c.escape_default()) } else { result.push(c) }
    }
    result
}

/// `text` on one line, with whatever would steer a terminal spelled out.
pub fn visible(text: &str) -> String {
    spelled_out(text, steers)
}

/// The same, but with its line breaks and tabs.
pub fn visible_lines(text: &str) -> String {
    spelled_out(text, |c| steers(c) && !"\n\t".contains(c))
}

/// Indented JSON, in which whatever would steer a terminal is escaped.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let plain = serde_json::to_string_pretty(value)?;
    let mut escaped = String::with_capacity(plain.len() + 1);
    for c in plain.chars().chain(['\n']) {
        // Those inside of strings are escaped already, so a line break is part of the layout.
        if steers(c) && c != '\n' {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    Ok(escaped)
}

/// Tells the user something beside the result.
pub fn note(text: &str) {
    // With standard error gone, there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "note: {}", visible(text));
}

/// Tells the user why the command has failed.
pub fn error(cause: &impl std::fmt::Display) {
    // With standard error gone too, the status is all that is left to give.
    let _ = writeln!(std::io::stderr(), "error: {}", visible(&format!("{cause:#}")));
}
