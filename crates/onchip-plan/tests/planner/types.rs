use std::collections::HashSet;

use onchip_plan::{Access, Element, Layout, Swizzle, Tensor, Type};

use crate::support::refused;

#[test]
fn narrow_elements_are_packed() {
    assert_eq!(Type::array(Element::I4, 10).size(), Ok(5));
    assert_eq!(Type::array(Element::Bit, 9).size(), Ok(2));
    assert_eq!(Type::array(Element::E2m3, 4).size(), Ok(3));
    assert_eq!(Tensor::new(Element::I4, [64, 128]).computed_as(Element::F16).size(), Ok(4096));
}

#[test]
fn elements_are_read_by_their_usual_names() {
    let names =
        ["INT4", "uint8", "fp8", "fp8-e5m2", "float8_e4m3fn", "bfloat16", "float", "float64", "b1"];
    let read = names.map(|name| name.parse::<Element>().unwrap().name());
    assert_eq!(read, ["i4", "u8", "e4m3", "e5m2", "e4m3", "bf16", "f32", "f64", "bit"]);
    refused("f17".parse::<Element>(), "bf16");
}

#[test]
fn structs_are_laid_out_as_in_c() {
    let inner = Type::structure([("flag", Element::U8.into()), ("scale", Element::F16.into())]);
    let outer = Type::structure([
        ("tag", Element::U8.into()),
        ("sum", Element::F64.into()),
        ("inner", inner),
    ]);
    assert_eq!((outer.size(), outer.alignment()), (Ok(24), 8));
    let fields = [("tag", 0), ("sum", 8), ("inner", 16), ("inner.flag", 16), ("inner.scale", 18)];
    assert_eq!(outer.fields().unwrap(), fields.map(|(name, offset)| (name.to_owned(), offset)));
    assert_eq!(Type::array(outer, 3).size(), Ok(72));
}

#[test]
fn nested_layouts_split_their_coordinates() {
    let layout: Layout = " (8, (4, 2)) : (_4, (1, 32))".parse().unwrap();
    assert_eq!(layout.to_string(), "(8,(4,2)):(4,(1,32))");
    assert_eq!((layout.shape(), layout.footprint()), (vec![8, 8], 64));
    assert_eq!([[3, 5], [7, 7], [8, 0]].map(|at| layout.index(&at)), [Some(45), Some(63), None]);
    assert_eq!(Layout::row_major(&[2, 3, 4]).to_string(), "(2,3,4):(12,4,1)");
    assert_eq!(Layout::column_major(&[2, 3]).index(&[1, 2]), Some(5));
    for text in [
        "",
        "(8,4)",
        "(8,4):(1)",
        "(8,4):(4,1))",
        "(8,-4):(4,1)",
        &format!("{0}:{0}", "(".repeat(99_999)),
    ] {
        refused(text.parse::<Layout>(), "nest alike");
    }
}

#[test]
fn the_128_byte_swizzle_matches_tma_boxes() {
    let tile = Tensor::new(Element::Bf16, [64, 128]).swizzle(Swizzle::B128);
    let byte = |row, column| tile.bit_offset(&[row, column]).unwrap() / 8;
    assert_eq!(
        [byte(0, 9), byte(1, 0), byte(3, 8), byte(8, 0), byte(0, 64)],
        [18, 128 + 16, 384 + 32, 1024, 8192]
    );
    assert_eq!([Swizzle::B32, Swizzle::B64, Swizzle::B128].map(Swizzle::period), [256, 512, 1024]);
}

#[test]
fn every_element_has_its_own_place_within_the_size() {
    for swizzle in [
        Swizzle::None,
        Swizzle::B32,
        Swizzle::B64,
        Swizzle::B128,
        Swizzle::Xor { bits: 5, base: 2, shift: 5 },
    ] {
        for element in [Element::I4, Element::F16, Element::F32] {
            for tensor in [
                Tensor::new(element, [13, 75]),
                Tensor::with_layout(element, Layout::column_major(&[13, 75])),
            ] {
                let tensor = tensor.swizzle(swizzle);
                let places: HashSet<u64> = (0..13 * 75)
                    .map(|at| tensor.bit_offset(&[at / 75, at % 75]).unwrap())
                    .collect();
                assert_eq!(places.len(), 13 * 75, "{tensor}");
                assert!(
                    places.iter().all(|bit| bit + element.bits() <= 8 * tensor.size().unwrap()),
                    "{tensor}"
                );
            }
        }
    }
}

#[test]
fn bank_conflicts_are_counted() {
    let square = Tensor::new(Element::F32, [32, 32]);
    assert_eq!(square.bank_conflicts(&Access::row(1)), Ok(0));
    assert_eq!(square.bank_conflicts(&Access::row(4)), Ok(0));
    assert_eq!(square.bank_conflicts(&Access::column(1)), Ok(31));
    assert_eq!(square.bank_conflicts(&Access::lanes(1, [[5, 5]; 32])), Ok(0));
    assert_eq!(
        square.bank_conflicts(&Access::lanes(1, (0..32).map(|lane| [lane / 16, lane % 16 * 2]))),
        Ok(1)
    );
    assert_eq!(square.clone().pad(1).bank_conflicts(&Access::column(1)), Ok(0));
    refused(square.pad(1).bank_conflicts(&Access::column(4)), "not one aligned vector");

    let tile = Tensor::new(Element::F16, [64, 64]);
    assert_eq!(tile.bank_conflicts(&Access::matrix()), Ok(4 * 7));
    assert_eq!(tile.clone().pad(8).bank_conflicts(&Access::matrix()), Ok(0));
    refused(tile.bank_conflicts(&Access::row(16)), "128 bits");
    refused(tile.bank_conflicts(&Access::lanes(1, [[64, 0]])), "outside");
}

#[test]
fn a_swizzle_without_conflicts_is_chosen() {
    let both = [Access::matrix(), Access::row(8)];
    let choice =
        |columns| Tensor::new(Element::F16, [64, columns]).conflict_free_swizzle(&both).unwrap();
    assert_eq!(
        [8, 16, 32, 64, 128].map(choice),
        [Swizzle::None, Swizzle::B32, Swizzle::B64, Swizzle::B128, Swizzle::B128]
    );
    let transpose = Tensor::new(Element::F32, [32, 32])
        .conflict_free_swizzle(&[Access::row(1), Access::column(1)]);
    assert_eq!(transpose, Ok(Swizzle::Xor { bits: 5, base: 2, shift: 5 }));
}

#[test]
fn impossible_tensors_are_refused() {
    let tile = Tensor::new(Element::F16, [8, 64]);
    refused(tile.clone().pad(8).swizzle(Swizzle::B64).size(), "choose one");
    refused(tile.swizzle(Swizzle::Xor { bits: 200, base: 200, shift: 200 }).size(), "<= 24");
    refused(Tensor::new(Element::F64, [u64::MAX, u64::MAX]).size(), "limit");
}
