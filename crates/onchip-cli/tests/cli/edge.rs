//! Integer products, memory budgets, boards and power modes.

use onchip::DType::F32;

use crate::support::*;

#[test]
fn int8_is_within_its_tolerance_and_tells_what_it_costs() {
    let folder = Folder::empty();
    let words = "attention --causal --check --device cpu --compute int8 --json";
    let json = Run::of(folder.command(words).arg(example())).ok().json();
    assert!(json["forward"]["kernel"].as_str().unwrap().contains("in int8"), "{json}");
    assert!((0.003..0.04).contains(&json["int8"]["relative_error"].as_f64().unwrap()), "{json}");
}

#[test]
fn int8_is_refused_where_it_cannot_be_honoured() {
    let d_out = random("d_out", F32, &[1, 9, 4, 8]);
    let folder = Folder::with(&[qkv(F32, &[1]), vec![d_out]].concat());
    folder.attention("--device cpu --compute int8").refused(&["int8", "no backward pass"]);
    folder.attention("--compute int4").refused(&["--compute", "float or int8"]);
    assert_eq!(folder.file_count(), 1);
}
