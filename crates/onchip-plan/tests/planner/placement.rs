use std::time::Duration;

use onchip_plan::{Buffer, Element, ErrorKind, MAX_BYTES, Planner, Space, Swizzle, Target, Tensor};

use crate::support::{offset, planner, refused, solve};

#[test]
fn a_swizzled_tile_after_a_barrier_is_aligned_to_its_period() {
    let tile = Buffer::new("tile", Tensor::new(Element::F16, [64, 64]).swizzle(Swizzle::B128));
    let plan = solve([Buffer::barriers("full", 1).at(0), tile.clone()]);
    assert_eq!((offset(&plan, "tile"), plan.shared_alignment()), (1024, 1024));
    let free = solve([Buffer::barriers("full", 1), tile]);
    assert_eq!((offset(&free, "tile"), free.shared_bytes()), (0, 8192 + 8));
}

#[test]
fn an_f32_after_a_byte_is_aligned_to_four() {
    let plan = solve([Buffer::bytes("flag", 1).at(0), Buffer::new("sum", Element::F32)]);
    assert_eq!(offset(&plan, "sum"), 4);
}

#[test]
fn an_empty_buffer_causes_no_overlap() {
    let plan = solve([Buffer::bytes("a", 100), Buffer::bytes("b", 0), Buffer::bytes("c", 10)]);
    let (a, c) = (offset(&plan, "a"), offset(&plan, "c"));
    assert!(a + 100 <= c || c + 10 <= a);
    assert_eq!((plan.shared_bytes(), solve([]).shared_bytes()), (110, 0));
}

#[test]
fn lifetimes_are_half_open_and_reuse_can_be_turned_off() {
    let buffers = [Buffer::bytes("a", 64).live(0..2), Buffer::bytes("b", 64).live(2..4)];
    assert_eq!(solve(buffers.clone()).shared_bytes(), 64);
    assert_eq!(planner(buffers).reuse(false).solve().unwrap().shared_bytes(), 128);
}

#[test]
fn every_stage_is_aligned() {
    let plan = solve([Buffer::bytes("ring", 100).align(128).stages(3)]);
    let ring = plan.get("ring").unwrap();
    assert_eq!((ring.stage_stride(), ring.size()), (128, 356));
}

#[test]
fn an_overlay_holds_only_its_own_part_of_a_dead_host() {
    let plan = solve([
        Buffer::bytes("scores", 128).live(0..2),
        Buffer::bytes("weights", 64).overlay("scores", 64).live(1..4),
        Buffer::bytes("late", 64).live(2..4),
    ]);
    assert_eq!(
        (plan.shared_bytes(), offset(&plan, "weights"), offset(&plan, "late")),
        (128, 64, 0)
    );
}

#[test]
fn a_misfit_names_the_peak_and_the_shortfall() {
    let buffers = [("early", 90, 0..1), ("k", 60, 1..5), ("v", 70, 3..6)]
        .map(|(name, size, live)| Buffer::bytes(name, size).live(live));
    let error = planner(buffers).capacity(100).solve().unwrap_err();
    assert_eq!((error.kind(), error.shortfall()), (ErrorKind::CannotFit, Some(30)));
    assert_eq!(error.peak(), [("v".to_owned(), 70), ("k".to_owned(), 60)]);
    assert_eq!(
        error.to_string(),
        "cannot fit: shared memory needs 130 bytes, 30 more than the capacity of 100. \
         At the peak (step 3), 130 bytes are live: \"v\" (70), \"k\" (60)"
    );
}

#[test]
fn a_search_can_prove_more_than_the_load_shows() {
    // Five buffers in a ring, of which only neighbours meet: two are live at a time, and three places are needed.
    let ring = (0..4).map(|i| Buffer::bytes(i.to_string(), 1).live(i..i + 2));
    let plan = solve(ring.chain([Buffer::bytes("4", 1).live(0..5).gap(1..4)]));
    let usage = plan.usage(Space::Shared).unwrap();
    assert_eq!((usage.peak_load, usage.lower_bound, usage.used), (2, 3, 3));
}

#[test]
fn running_out_of_time_is_not_called_impossible() {
    let tight = planner(crate::scale::cut_rectangle(1, 400)).capacity(1024);
    let error = tight.clone().time_limit(Duration::ZERO).solve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(
        error.to_string().starts_with("not found in time")
            && error.shortfall() > Some(0)
            && !error.peak().is_empty()
    );
    assert_eq!(tight.solve().unwrap().shared_bytes(), 1024);
}

#[test]
fn fixed_offsets_that_overlap_are_named() {
    let error =
        planner([Buffer::bytes("a", 8).at(0), Buffer::bytes("b", 8).at(4)]).solve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CannotFit);
    assert!(error.to_string().contains(r#""a" and "b" overlap"#), "{error}");
}

#[test]
fn the_largest_values_do_not_overflow() {
    let huge = |name: &str| {
        Buffer::bytes(name, MAX_BYTES - 1).align(MAX_BYTES).live(u64::MAX - 2..u64::MAX)
    };
    let plan = solve([huge("a"), huge("b"), huge("c").at(MAX_BYTES)]);
    assert_eq!(plan.shared_bytes(), 3 * MAX_BYTES - 1);
    assert!(plan.to_svg().contains("TiB"));
    assert!(Planner::new(&Target::custom("none", 0)).time_limit(Duration::MAX).solve().is_ok());
}

#[test]
fn wrong_buffers_are_refused_by_name() {
    let (a, b) = (Buffer::bytes("a", 8), Buffer::bytes("b", 8));
    let (start, end) = (5, 3);
    let cases = [
        (a.clone().align(0), "at least 1"),
        (a.clone().stages(0), "at least 1"),
        (a.clone().stages(u64::MAX), "limit"),
        (Buffer::bytes("a", u64::MAX), "limit"),
        (a.clone().at(u64::MAX), "limit"),
        (a.clone().align(8).at(4), "not a multiple"),
        (a.clone().live(start..end), "ends at 3 before it starts at 5"),
        (a.clone().live(0..4).gap(3..5), "gap 3..5"),
        (a.clone().partial_gap(1..2, 4..9), "not within its size"),
        (a.clone().overlay("c", 0), "no buffer is named \"c\""),
        (a.clone().overlay("a", 0), "circle"),
        (a.clone().overlay("b", 1), "would end at 9"),
        (a.clone().overlay("b", 0).at(0), "host's offset"),
        (Buffer::new("a", Element::F32).overlay("b", 2), "multiples of 4"),
        (a.same_half_as("b"), "64-row"),
    ];
    for (buffer, words) in cases {
        let result = planner([b.clone(), buffer]).solve();
        refused(result.clone(), "buffer \"a\"");
        refused(result, words);
    }
    refused(planner([b.clone(), b]).solve(), "two buffers are named \"b\"");
}
