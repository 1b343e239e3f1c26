//! Writes out the loops of a shader that count up to a constant.
//!
//! An array stays in registers only if every index is constant. WGSL cannot ask for a loop to be unrolled, and for
//! an array of matrices NVIDIA's driver does not even see through a `let` or an argument. So each
//! `for (var i = 0u; i < COUNT; i++)` becomes its turns, where `COUNT` is numbers and constants joined by `*` and
//! `/`. Such a loop has no `break` or `continue`. One that should stay a loop compares with `!=`.

use std::fmt::Write;

const OPENING: &str = "for (var ";

pub(super) fn unrolled(shader: &str) -> String {
    let mut text = String::with_capacity(2 * shader.len());
    write_out(shader, shader, &mut text);
    text
}

fn write_out(mut rest: &str, shader: &str, text: &mut String) {
    while let Some((before, header)) = rest.split_once(OPENING) {
        *text += before;
        let Some((counter, count, body, after)) = counted_loop(header, shader) else {
            *text += OPENING;
            rest = header;
            continue;
        };
        let mut turn = String::new();
        write_out(body, shader, &mut turn);
        for index in 0..count {
            let _ = write!(text, "{{ const {counter} = {index}u; {turn} }}");
        }
        rest = after;
    }
    *text += rest;
}

/// The counter, the count, the body and what follows, of a loop whose text after [`OPENING`] is `header`.
fn counted_loop<'a>(header: &'a str, shader: &str) -> Option<(&'a str, usize, &'a str, &'a str)> {
    let (counter, rest) = header.split_once(' ')?;
    let rest = rest.strip_prefix("= 0u; ")?.strip_prefix(counter)?.strip_prefix(" < ")?;
    let (bound, rest) = rest.split_once("; ")?;
    let rest = rest.strip_prefix(counter)?.strip_prefix("++) {")?;
    let mut depth = 1;
    let end = rest.find(|letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    })?;
    Some((counter, value(bound, shader)?, &rest[..end], &rest[end + 1..]))
}

fn value(expression: &str, shader: &str) -> Option<usize> {
    let factor = |word: &str| {
        word.parse().ok().or_else(|| {
            let (_, definition) = shader.split_once(&format!("const {word}: u32 = "))?;
            value(definition.split_once(';')?.0, shader)
        })
    };
    let mut words = expression.split(' ');
    let mut result = factor(words.next()?)?;
    while let Some(operator) = words.next() {
        result = match (operator, factor(words.next()?)?) {
            ("*", other) => result * other,
            ("/", other) => result.checked_div(other)?,
            _ => return None,
        };
    }
    Some(result)
}

#[cfg(test)]
mod tests {
    use super::unrolled;

    #[test]
    fn only_loops_that_count_up_to_a_constant_are_written_out() {
        let constants = "const A: u32 = 4; const B: u32 = 3 * A / 6;";
        let nested =
            "for (var i = 0u; i < B; i++) {for (var j = 0u; j < 1; j++) {if x {f(i, j);}}}g();";
        let turn = |i| format!("{{ const i = {i}u; {{ const j = 0u; if x {{f(i, j);}} }} }}");
        assert_eq!(
            unrolled(&format!("{constants}{nested}")),
            format!("{constants}{}{}g();", turn(0), turn(1))
        );
        for header in ["i < n; i++", "i != A; i++", "i < A + 1; i++", "i < A; i += 2"] {
            let kept = format!("{constants}for (var i = 0u; {header}) {{ f(i); }}");
            assert_eq!(unrolled(&kept), kept);
        }
    }
}
