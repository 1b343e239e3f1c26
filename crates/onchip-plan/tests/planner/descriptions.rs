use onchip_plan::{Plan, Planner, Space};
use serde_json::Value;

use crate::support::refused;

const FROZEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/frozen");

fn example(name: &str) -> Planner {
    Planner::from_file(format!("{}/../../examples/plans/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn shares(plan: &Plan, a: &str, b: &str) -> bool {
    let (a, b) = (plan.get(a).unwrap(), plan.get(b).unwrap());
    a.offset() < b.offset() + b.size() && b.offset() < a.offset() + a.size()
}

#[test]
fn blackwell_attention_fits_512_columns_from_lifetimes_alone() {
    for (file, sums) in [
        ("blackwell-attention-forward.toml", ["o0", "o1"]),
        ("blackwell-attention-backward.toml", ["dk", "dv"]),
    ] {
        let plan = example(file).solve().unwrap();
        assert_eq!(
            (plan.usage(Space::Tensor).unwrap().used, plan.is_optimal()),
            (512, true),
            "{plan}"
        );
        for tile in plan.placements().iter().filter(|placed| placed.space() == Space::Tensor) {
            assert!(
                sums.iter().all(|&sum| sum == tile.name() || !shares(&plan, sum, tile.name())),
                "{plan}"
            );
        }
        assert!(example(file).reuse(false).solve().unwrap_err().shortfall() >= Some(128));
    }
}

#[test]
fn the_other_examples_are_optimal() {
    for file in ["hopper-gemm.toml", "tcgen05-product.toml", "decoder-layer.csv"] {
        assert!(example(file).solve().unwrap().is_optimal(), "{file}");
    }
}

/// Whether everything in `old` is still in `new`, which may have more keys.
fn keeps(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| keeps(old, new))
        }
        _ => old == new,
    }
}

/// The frozen files are never edited. Their offsets are fixed or forced, so no change of solver moves them.
#[test]
fn version_1_still_reads_and_writes_the_same() {
    for name in ["intervals-v1", "program-v1", "misfit-v1"] {
        let result = Planner::from_file(format!("{FROZEN}/{name}.toml")).unwrap().solve();
        let written = result.map_or_else(|error| error.to_json(), |plan| plan.to_json());
        let frozen = std::fs::read_to_string(format!("{FROZEN}/{name}.json")).unwrap();
        assert!(
            keeps(
                &serde_json::from_str(&frozen).unwrap(),
                &serde_json::from_str(&written).unwrap()
            ),
            "{written}"
        );
    }
}

#[test]
fn version_1_still_reads_as_csv_and_json() {
    let solve = |name| Planner::from_file(format!("{FROZEN}/{name}")).unwrap().solve().unwrap();
    let table = std::fs::read_to_string(format!("{FROZEN}/table-v1.csv")).unwrap();
    assert_eq!(solve("table-v1.csv").to_csv().unwrap(), table);
    assert_eq!(solve("description-v1.json").shared_bytes(), 16384);
}

#[test]
fn the_format_is_told_from_the_contents() {
    let texts = [
        "id,lower,upper,size\na,0,1,2048",
        "\u{feff}[[buffer]]\r\nname = 'a'\r\nbytes = '2KiB'",
        r#"{"buffer": [{"name": "a", "bytes": 2048}]}"#,
    ];
    for text in texts {
        assert_eq!(
            Planner::from_reader(text.as_bytes()).unwrap().solve().unwrap().shared_bytes(),
            2048
        );
    }
}

#[test]
fn a_custom_target_can_be_described() {
    let text = "capacity = 1000\nreserved = 100\nmultiprocessor = { bytes = 1000, blocks = 8, threads = 512 }\n\
                buffer = [{ name = 'a', bytes = 200 }]";
    assert_eq!(Planner::from_toml(text).unwrap().solve().unwrap().occupancy(32, None).blocks(), 3);
}

#[test]
fn mistakes_are_named() {
    let cases = [
        ("\n", "empty"),
        ("version = 2\nnovelty = 1", "format version 2"),
        ("\n\ntraget = 'sm_90'", "line 3: unknown field `traget`"),
        ("[[buffer]]\nname = 'a'\nbytes = -1", "line 3: \"-1\" is negative"),
        ("[[buffer]]\nname = 'a'\nbytes = '4KB'", "line 3: \"4KB\" has an unknown unit"),
        ("buffer = [{ name = 'a' }]", "buffer \"a\": it needs exactly one of"),
        ("buffer = [{ name = 'a', bytes = 4, swizzle = 32 }]", "give its element `type`"),
        ("buffer = [{ name = 'a', type = 'f16', swizzle = 16 }]", "a swizzle is 32, 64, 128"),
        ("buffer = [{ name = 'a', type = 'f16', space = 'tensor', pad = 1 }]", "remove `pad`"),
        (
            "buffer = [{ name = 'a', fields = [{ name = 'f', bytes = 1, stages = 2 }] }]",
            "field \"f\": remove `stages`",
        ),
        ("buffer = [{ name = 'a', bytes = 1, live = [1, 2, 3] }]", "[start, end]"),
        ("program = [{ wait = 'x', reads = ['a'] }]", "program entry 1: at \"x\", only a step"),
        (
            "program = [{ role = 'r', do = [{ step = 's', wait = 'x' }] }]",
            "role \"r\": program entry 1",
        ),
        ("views = { v = 'a' }", "add a program"),
    ];
    for (text, words) in cases {
        refused(Planner::from_toml(text), words);
    }
    refused(Planner::from_toml(format!("program = {}", "[{ loop = ".repeat(5000))), "line 1");
}
