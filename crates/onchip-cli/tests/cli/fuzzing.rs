//! Spoiled files and names are read or refused, and never cause a panic.

use std::path::Path;
use std::str::FromStr;

use onchip::DType::F32;
use onchip::QuantizedMatrix;
use onchip_check::fuzz;
use onchip_plan::{Language, Planner};

use crate::support::*;

fn sample(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)).unwrap()
}

/// What is read is also solved, and written in every form.
fn plans(bytes: &[u8]) -> bool {
    let Ok(plan) = Planner::from_reader(bytes).and_then(|planner| planner.solve()) else {
        return false;
    };
    let texts = [plan.to_json(), plan.to_svg(), plan.to_string(), plan.constants(Language::Rust)];
    assert!(texts.iter().all(|text| !text.is_empty()));
    if let Ok(table) = plan.to_csv() {
        Planner::from_csv(table).unwrap();
    }
    true
}

#[test]
fn the_planners_readers() {
    let toml = [
        "examples/plans/hopper-gemm.toml",
        "examples/plans/tcgen05-product.toml",
        "examples/plans/blackwell-attention-forward.toml",
        "crates/onchip-plan/tests/frozen/intervals-v1.toml",
        "crates/onchip-plan/tests/frozen/program-v1.toml",
    ];
    assert!(fuzz(&toml.map(sample), 1000, plans) > 0);
    let table = "id,lower,upper,size,alignment,offset,gaps\na,0,9,64,16,0,2-4\nb,2,4,48,8,,\n";
    assert!(fuzz(&[sample("examples/plans/decoder-layer.csv"), table.into()], 500, plans) > 0);
    let json = r#"{"capacity": 65536, "buffer": [{"name": "a", "size": 64, "live": [0, 2]},
        {"name": "b", "type": "f16", "shape": [16, 64], "swizzle": 128, "stages": 2}]}"#;
    assert!(fuzz(&[json], 500, plans) > 0);
}

#[test]
fn names_of_chips_types_and_layouts() {
    fn names<T: FromStr>(samples: &[&str]) {
        fuzz(samples, 1000, |bytes| String::from_utf8_lossy(bytes).parse::<T>().is_ok());
    }
    names::<onchip::DeviceId>(&["cuda:0", "wgpu:1", "cpu"]);
    names::<onchip::WeightFormat>(&["int4-g128-zp", "int8"]);
    names::<onchip_plan::Target>(&["sm_90a", "8.6", "apple7"]);
    names::<onchip_plan::Element>(&["bf16", "int4", "e4m3"]);
    names::<onchip_plan::Access>(&["row:8", "matrix"]);
    names::<onchip_plan::Layout>(&["(8,(4,2)):(4,(1,32))", "64:1"]);
}

#[test]
fn ggml_blocks() {
    let readers =
        [(34, QuantizedMatrix::from_q8_0 as fn(&_, _, _) -> _), (18, QuantizedMatrix::from_q4_0)];
    for (block, read) in readers {
        let whole: Vec<u8> = (0..4 * block).map(|at| at % 60).collect();
        assert!(fuzz(&[whole], 1000, |bytes| read(bytes, 2, 64).is_ok()) > 0);
    }
}

/// 1 is for a result out of tolerance, which spoiled numbers may well give.
fn ends_cleanly(run: &Run) -> bool {
    assert!(matches!(run.code, Some(0..=2)), "{run:?}");
    run.code == Some(0)
}

#[test]
fn files_of_tensors() {
    let packed = [
        i64s("cu_seqlens_q", &[0, 4, 9]),
        i64s("cu_seqlens_k", &[0, 7, 12]),
        random("d_out", F32, &[9, 4, 8]),
    ];
    let paged = [
        random("q", F32, &[1, 1, 1, 4]),
        random("k", F32, &[2, 2, 1, 4]),
        random("v", F32, &[2, 2, 1, 4]),
        raw("page_table", "I32", &[1, 2], [1, 0].into_iter().flat_map(i32::to_le_bytes).collect()),
        i64s("kv_lengths", &[3]),
    ];
    let runs = |bytes: &[u8]| ends_cleanly(&Folder::with_bytes(bytes).attention("--device cpu"));
    for entries in [[&qkv(F32, &[])[..], &packed].concat(), paged.into()] {
        let whole = file_bytes(&entries);
        let length = u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize;
        let (header, data) = whole[8..].split_at(length);
        let file = |header: &[u8], data: &[u8]| {
            [&(header.len() as u64).to_le_bytes(), header, data].concat()
        };
        fuzz(&[&whole], 40, runs);
        fuzz(&[header], 80, |header| runs(&file(header, data)));
        // The indices come last, or nearly so.
        let reversed = |bytes: &[u8]| bytes.iter().rev().copied().collect::<Vec<_>>();
        fuzz(&[reversed(data)], 40, |data| runs(&file(header, &reversed(data))));
    }
}

#[test]
fn values_of_flags() {
    let folder = Folder::with(&qkv(F32, &[1]));
    let flags = [
        "--window=3,1 --scale=0.5 --softcap=30 --dropout=0.1 --seed=7",
        "--memory-budget=1MiB --threads=2",
        "--kv-format=int8 --compute=int8",
    ];
    let accepted = fuzz(&flags, 200, |bytes| {
        let flags = String::from_utf8_lossy(bytes).replace('\0', "");
        ends_cleanly(&folder.attention(&format!("--device cpu {flags}")))
    });
    assert!(accepted > 0);
}
