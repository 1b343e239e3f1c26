//! Jinja as transformers sets it up.

use std::time::UNIX_EPOCH;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, filters, tests};

use super::date;

/// A template comes with a download, so it may not run for ever. Real ones take some hundred steps a message.
const MOST_STEPS: u64 = 5_000_000;

pub(super) fn render(source: &str, context: Value) -> Result<String, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(MOST_STEPS));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", |pattern: String| {
        date::format(&pattern, UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
            .ok_or_else(|| failure(format!("the date format {pattern:?} is not supported")))
    });
    jinja.add_filter("tojson", to_json);
    // Templates ask these of `tools`, which is none, and of a message's text, and expect Python's answers.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
    jinja.add_test("sequence", |value: &Value| {
        tests::is_sequence(value) || matches!(value.kind(), ValueKind::String | ValueKind::Map)
    });
    // Jinja reads every line ending as a newline.
    jinja.render_str(&without_generation_tags(source).replace("\r\n", "\n"), context)
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// transformers adds a block that marks the assistant's words for training, and changes no text.
fn without_generation_tags(source: &str) -> String {
    let tag = |piece: &str| {
        let inside = piece.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(['-', '+', ' ']) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    };
    source.split("{%").map(tag).collect::<Vec<_>>().join("{%")
}

/// As Python's `json.dumps`: minijinja's own also escapes what is special in HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    const FOR_HTML: [(&str, &str); 4] =
        [(r"\u0027", "'"), (r"\u003c", "<"), (r"\u003e", ">"), (r"\u0026", "&")];
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson's ensure_ascii is not supported".into()));
    }
    let unescape = |piece: &str| {
        FOR_HTML.iter().fold(piece.to_owned(), |text, (escape, plain)| text.replace(escape, plain))
    };
    let json = filters::tojson(value, None, options)?.to_string();
    // An escaped backslash starts no other escape.
    Ok(json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\"))
}
