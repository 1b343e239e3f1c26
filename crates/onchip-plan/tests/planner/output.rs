use std::collections::HashSet;

use onchip_plan::{Buffer, Element, Language, Planner, Program, Step, Swizzle, Tensor, Type};

use crate::support::{planner, solve};

pub const AWKWARD_NAMES: [&str; 12] = [
    "<script>&\"'",
    "a*/ int x; /*",
    "line\nbreak\\",
    "=SUM(A1)",
    "'=quoted",
    "k-tile",
    "k tile",
    "K_TILE_2",
    "shared",
    "7",
    "缓冲",
    "bell\u{7}\u{202e}",
];

#[test]
fn constants_are_written_in_each_language() {
    let plan =
        solve([Buffer::new("k", Tensor::new(Element::Bf16, [64, 128]).swizzle(Swizzle::B128))
            .stages(2)]);
    let lines = [
        (Language::Cuda, "constexpr unsigned K_STAGE_STRIDE = 16384;\n"),
        (Language::Wgsl, "const K_PANEL_BYTES: u32 = 8192u;\n"),
        (Language::Metal, "constant constexpr uint K_SWIZZLE_MASK = 112;\n"),
        (Language::Rust, "pub const SHARED_BYTES: usize = 32768;\n"),
    ];
    for (language, line) in lines {
        assert!(plan.constants(language).contains(line), "{}", plan.constants(language));
    }
    assert!(
        solve([Buffer::bytes("a", 1 << 32)])
            .constants(Language::Cuda)
            .contains("unsigned long long A_BYTES")
    );
}

#[test]
fn any_name_gives_distinct_identifiers_and_stays_in_its_comment() {
    let fields = ["tile", "a b", "a-b", "?"].map(|name| (name, Type::bytes(1)));
    let buffers = AWKWARD_NAMES
        .map(|name| Buffer::bytes(name, 1))
        .into_iter()
        .chain([Buffer::new("k", Type::structure(fields))]);
    let text = solve(buffers).constants(Language::Cuda);
    let mut declared = HashSet::new();
    for line in text.lines().filter(|line| !line.is_empty()) {
        assert!(
            line.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && !line.ends_with('\\'),
            "{line}"
        );
        if !line.starts_with("// ") {
            let (name, value) = line
                .strip_prefix("[[maybe_unused]] constexpr unsigned ")
                .unwrap()
                .split_once(" = ")
                .unwrap();
            assert!(
                name.starts_with(char::is_alphabetic)
                    && name.chars().all(|c| c.is_alphanumeric() || c == '_'),
                "{line}"
            );
            assert!(
                value.trim_end_matches(';').parse::<u32>().is_ok() && declared.insert(name),
                "{line}"
            );
        }
    }
    assert_eq!(declared.len(), 2 + 13 * 4 + 4);
}

#[test]
fn any_name_stays_text_in_the_svg_and_the_table() {
    let program = Program::new().step(Step::new("</text><script/>").writes(AWKWARD_NAMES));
    let plan = planner(AWKWARD_NAMES.map(|name| Buffer::bytes(name, 64)))
        .program(program)
        .solve()
        .unwrap();
    let svg = plan.to_svg();
    let document = roxmltree::Document::parse(&svg).unwrap();
    assert!(!document.descendants().any(|node| node.has_tag_name("script")));
    for text in ["<script>&\"'", "line\\nbreak\\", "缓冲", "</text><script/>"] {
        assert!(document.descendants().any(|node| node.text() == Some(text)), "{text}");
    }
    let table = plan.to_string();
    assert!(
        table.lines().count() == 2 + AWKWARD_NAMES.len() && !table.contains('\u{7}'),
        "{table}"
    );
}

#[test]
fn the_svg_draws_each_buffer_to_scale() {
    let svg = solve([Buffer::bytes("a", 300).live(0..4).at(0), Buffer::bytes("b", 100).live(3..4)])
        .to_svg();
    let document = roxmltree::Document::parse(&svg).unwrap();
    let rect = |name: &str| {
        let title = document
            .descendants()
            .find(|node| node.has_tag_name("title") && node.text().unwrap().starts_with(name));
        ["x", "y", "width", "height"].map(|key| {
            title.unwrap().parent().unwrap().attribute(key).unwrap().parse::<f64>().unwrap()
        })
    };
    let ([ax, ay, a_width, a_height], [bx, by, b_width, b_height]) = (rect("a:"), rect("b:"));
    assert_eq!(
        (a_width, a_height, ax + a_width, ay),
        (4.0 * b_width, 3.0 * b_height, bx + b_width, by + b_height)
    );
    for empty in [solve([]), solve([Buffer::bytes("never", 4).live(9..9)])] {
        assert!(
            roxmltree::Document::parse(&empty.to_svg()).is_ok() && !empty.to_svg().contains("NaN")
        );
    }
}

#[test]
fn the_table_lists_buffers_by_address() {
    let buffers = [
        Buffer::barriers("full", 2),
        Buffer::new("k", Tensor::new(Element::F16, [64, 64]).pad(8)).stages(2).live(1..3).at(0),
    ];
    let plan = Planner::new(&"sm_89".parse().unwrap())
        .buffers(buffers)
        .block(128, Some(64))
        .solve()
        .unwrap();
    let expected = "\
shared memory: 18,448 of 101,376 bytes; proven optimal
  offset    size  buffer  live        holds
       0  18,432  k       1..3        f16[64, 64], rows padded by 8, 2 stages
  18,432      16  full    throughout  mbarrier[2]
on sm_89 with 128 threads: 5 blocks per SM, limited by shared memory
";
    assert_eq!(plan.to_string(), expected);
}
