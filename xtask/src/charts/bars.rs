//! Bar charts.

pub(crate) struct Bar {
    pub(crate) label: String,
    pub(crate) value: f64,
    pub(crate) text: String,
    pub(crate) ours: bool,
}

/// Panels side by side, each with a title and its own scale.
pub(crate) fn draw(panels: &[(String, Vec<Bar>)]) -> String {
    const PANEL: usize = 475;
    const LABELS: usize = 185;
    const ROW: usize = 24;
    let width = PANEL * panels.len();
    let height = 50 + ROW * panels.iter().map(|(_, bars)| bars.len()).max().unwrap_or(0);
    let mut svg = String::new();
    for (panel, (title, bars)) in panels.iter().enumerate() {
        let left = panel * PANEL + LABELS;
        let largest = bars.iter().map(|bar| bar.value).fold(f64::MIN_POSITIVE, f64::max);
        svg += &format!(
            "<text x=\"{}\" y=\"22\" font-weight=\"bold\">{title}</text>\n",
            panel * PANEL + 10
        );
        for (row, Bar { label, value, text, ours }) in bars.iter().enumerate() {
            let top = 38 + ROW * row;
            let length = (230.0 * value / largest).ceil() as usize;
            let colour = if *ours { "#1f6feb" } else { "#9aa4af" };
            let baseline = top + 14;
            svg += &format!(
                "<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{label}</text>",
                left - 6
            );
            svg += &format!(
                "<rect x=\"{left}\" y=\"{top}\" width=\"{length}\" height=\"18\" fill=\"{colour}\"/>"
            );
            svg += &format!("<text x=\"{}\" y=\"{baseline}\">{text}</text>\n", left + length + 5);
        }
    }
    super::svg(width, height, &svg)
}
