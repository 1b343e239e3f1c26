use onchip_plan::{Buffer, Element, ErrorKind, Half, Limiter, Plan, Planner, Space};

use crate::support::{offset, refused};

fn tile(name: &str, rows: u64, columns: u64) -> Buffer {
    Buffer::tensor_memory(name, Element::F32, rows, columns)
}

fn blackwell(buffers: impl IntoIterator<Item = Buffer>) -> Planner {
    Planner::new(&"sm_100a".parse().unwrap()).buffers(buffers)
}

fn columns(planner: &Planner) -> (u64, u64) {
    let plan = planner.solve().unwrap();
    (plan.usage(Space::Tensor).unwrap().used, plan.tensor_columns())
}

#[test]
fn tiles_that_first_fit_spreads_over_640_columns_take_512() {
    let tiles = [
        tile("a", 128, 128).live(0..2),
        tile("b", 128, 128).live(1..10),
        tile("c", 128, 384).live(3..10),
    ];
    assert_eq!(columns(&blackwell(tiles)), (512, 512));
}

#[test]
fn an_allocation_is_a_power_of_two_from_32() {
    for (used, allocated) in [(1, 32), (32, 32), (33, 64), (260, 512)] {
        assert_eq!(columns(&blackwell([tile("a", 128, used)])), (used, allocated));
    }
    let error = blackwell([tile("a", 128, 512), tile("b", 128, 4)]).solve().unwrap_err();
    assert_eq!((error.kind(), error.shortfall()), (ErrorKind::CannotFit, Some(4)));
    assert!(error.to_string().contains("516 columns"), "{error}");
}

#[test]
fn narrow_elements_are_packed_and_columns_aligned() {
    assert_eq!(columns(&blackwell([Buffer::tensor_memory("p", Element::Bf16, 128, 128)])).0, 64);
    let odd = blackwell([tile("a", 128, 5), tile("b", 128, 5)]);
    assert_eq!((columns(&odd).0, columns(&odd.column_alignment(1)).0), (13, 10));
}

#[test]
fn two_64_row_tiles_share_columns() {
    let plan =
        blackwell([tile("a", 64, 256).half(Half::Upper), tile("b", 64, 256)]).solve().unwrap();
    assert_eq!(plan.tensor_columns(), 256);
    assert_eq!([plan.get("a").unwrap().address(), plan.get("b").unwrap().address()], [16 << 16, 0]);
}

#[test]
fn an_operand_stays_in_its_accumulators_half() {
    let tied = blackwell([
        tile("acc", 64, 64),
        tile("operand", 64, 64).same_half_as("acc"),
        tile("other", 64, 128),
    ]);
    let plan = tied.solve().unwrap();
    let half = |name| plan.get(name).unwrap().half().unwrap();
    assert!(half("acc") == half("operand") && half("acc") != half("other"));
    assert_eq!(columns(&tied), (128, 128));
}

#[test]
fn many_64_row_tiles_are_shared_out_evenly() {
    let tiles = (0..40).map(|nth| tile(&nth.to_string(), 64, 8 + nth % 5 * 8));
    let plan = blackwell(tiles).solve().unwrap();
    assert_eq!((plan.usage(Space::Tensor).unwrap().used, plan.is_optimal()), (480, true));
}

#[test]
fn the_address_gets_a_slot_and_columns_limit_occupancy() {
    let plan = blackwell([Buffer::bytes("flag", 1).at(0), tile("a", 128, 200)]).solve().unwrap();
    assert_eq!((offset(&plan, Plan::ADDRESS_SLOT), plan.shared_bytes()), (4, 8));
    let occupancy = plan.occupancy(128, None);
    assert_eq!((occupancy.blocks(), occupancy.limiter()), (2, Limiter::TensorMemory));
}

#[test]
fn what_the_hardware_cannot_do_is_refused() {
    refused(blackwell([tile("a", 32, 8)]).solve(), "64 or 128 rows");
    refused(blackwell([tile("a", 64, 8).at(0)]).solve(), "fixed half");
    refused(blackwell([tile("a", 128, 8), tile("b", 64, 8).same_half_as("a")]).solve(), "no half");
    refused(
        blackwell([
            tile("a", 64, 8).half(Half::Lower),
            tile("b", 64, 8).half(Half::Upper).same_half_as("a"),
        ])
        .solve(),
        "different",
    );
    refused(blackwell([tile("a", 128, 8), Buffer::bytes(Plan::ADDRESS_SLOT, 2)]).solve(), "u32");
    let error =
        blackwell([tile("a", 128, 8)]).target(&"sm_120".parse().unwrap()).solve().unwrap_err();
    assert!(error.to_string().contains("sm_120 has no tensor memory"), "{error}");
}
