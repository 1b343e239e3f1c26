//! The few SVG elements that a drawing needs.

use crate::output::printable;

pub(super) const WIDTH: f64 = 1100.0;

const STYLE: &str = "text{font-family:Inter,'Segoe UI','Helvetica Neue','DejaVu Sans',Arial,sans-serif;font-size:11px;fill:#5b6472}\
.title{font-size:16px;font-weight:600;fill:#1d2430}.note{font-size:12.5px}\
.name{font-size:12px;font-weight:600;fill:#1d2430}.small{font-size:10px;fill:#333c4a}.alarm{fill:#c2413b}\
.end{text-anchor:end}.middle{text-anchor:middle}\
.grid{stroke:#dfe3e9}.leader{stroke:#9aa3b0;stroke-width:.8}.stage{stroke:#fff;stroke-width:1.5}\
.limit{stroke:#c2413b;stroke-width:1.2;stroke-dasharray:6 4}\
.box{stroke:#fff}.fine{stroke:#fff;stroke-width:.4}.guest{stroke:#1d2430;stroke-width:.8;stroke-dasharray:3 2}";

#[derive(Clone, Copy)]
pub(super) struct Rect {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

#[derive(Default)]
pub(super) struct Canvas(String);

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The text, cut short with an ellipsis if it has more characters than this.
pub(super) fn clipped(text: &str, characters: usize) -> String {
    let text = printable(text);
    if text.chars().count() <= characters {
        return text;
    }
    text.chars().take(characters.saturating_sub(1)).chain(['…']).collect()
}

impl Canvas {
    pub fn rect(&mut self, rect: Rect, fill: &str, class: &str, tooltip: Option<&str>) {
        let Rect { x, y, width, height } = rect;
        let round = if width.min(height) > 8.0 { r#" rx="3""# } else { "" };
        self.0 += &format!(
            r#"<rect x="{x:.2}" y="{y:.2}" width="{width:.2}" height="{height:.2}"{round} fill="{fill}""#
        );
        if !class.is_empty() {
            self.0 += &format!(r#" class="{class}""#);
        }
        self.0 += &tooltip
            .map_or("/>\n".into(), |text| format!("><title>{}</title></rect>\n", escape(text)));
    }

    pub fn line(&mut self, (x1, y1): (f64, f64), (x2, y2): (f64, f64), class: &str) {
        self.0 += &format!(
            "<line x1=\"{x1:.1}\" y1=\"{y1:.1}\" x2=\"{x2:.1}\" y2=\"{y2:.1}\" class=\"{class}\"/>\n"
        );
    }

    pub fn text(&mut self, (x, y): (f64, f64), class: &str, text: &str) {
        self.0 +=
            &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" class=\"{class}\">{}</text>\n", escape(text));
    }

    /// Text that starts at a point and runs down to the right.
    pub fn slanted_text(&mut self, (x, y): (f64, f64), text: &str) {
        self.0 += &format!(
            "<text transform=\"translate({x:.1} {y:.1}) rotate(35)\">{}</text>\n",
            escape(text)
        );
    }

    pub fn finish(self, height: f64) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height:.0}\" viewBox=\"0 0 {WIDTH} {height:.0}\" \
             role=\"img\">\n<title>Memory plan: address against time</title>\n<style>{STYLE}</style>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
            self.0
        )
    }
}
