//! Progress on standard error.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that only a terminal shows, and that goes when it is dropped. `counts` is in indicatif's template
/// language.
pub fn bar(label: &str, total: u64, counts: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {counts}, {{eta}} left"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is ours").progress_chars("=> "))
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
