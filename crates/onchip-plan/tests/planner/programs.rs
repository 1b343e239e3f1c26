use onchip_plan::{Buffer, Plan, Program, Result, Step};

use crate::support::{planner, refused};

fn write(buffer: &str) -> Step {
    Step::new(format!("write {buffer}")).writes([buffer])
}

fn read(buffer: &str) -> Step {
    Step::new(format!("read {buffer}")).reads([buffer])
}

fn steps(steps: impl IntoIterator<Item = Step>) -> Program {
    steps.into_iter().fold(Program::new(), Program::step)
}

fn plan(names: &str, program: Program) -> Result<Plan> {
    planner(names.chars().map(|name| Buffer::bytes(name, 1))).program(program).solve()
}

/// The bytes that one-byte buffers, named by these letters, take.
fn bytes(names: &str, program: Program) -> u64 {
    plan(names, program).unwrap().shared_bytes()
}

#[test]
fn a_buffer_lives_from_its_write_to_its_last_read() {
    assert_eq!(bytes("ab", steps([write("a"), read("a"), write("b"), read("b")])), 1);
    assert_eq!(bytes("ab", steps([write("a"), write("b"), read("a")])), 2);
    assert_eq!(bytes("ab", steps([write("a"), read("a").writes(["b"])])), 2);
    assert_eq!(bytes("ab", steps([write("a"), read("a"), write("b"), write("a"), read("a")])), 1);
}

#[test]
fn what_is_unwritten_or_unused_is_kept() {
    assert_eq!(bytes("ab", steps([write("b"), read("a")])), 2);
    assert_eq!(bytes("ab", steps([write("b")])), 2);
}

#[test]
fn both_sides_of_a_choice_stay_live_until_it_is_read() {
    let program = steps([write("a"), write("b"), write("c"), read("either")]);
    assert_eq!(bytes("abc", program.choice("either", ["a", "part"]).view("part", "b")), 3);
}

#[test]
fn a_partial_write_ends_nothing() {
    let rewritten =
        |name| steps([write("a"), write("b"), write(name), read("a")]).view("part", "a");
    assert_eq!((bytes("ab", rewritten("a")), bytes("ab", rewritten("part"))), (1, 2));
    let staged =
        planner([Buffer::bytes("a", 1).stages(2), Buffer::bytes("b", 1)]).program(rewritten("a"));
    assert_eq!(staged.solve().unwrap().shared_bytes(), 3);
}

#[test]
fn a_value_that_crosses_iterations_lives_throughout() {
    assert_eq!(bytes("ab", Program::new().repeat(steps([write("a"), read("a"), write("b")]))), 1);
    assert_eq!(bytes("ab", steps([write("a")]).repeat(steps([read("a"), write("b")]))), 2);
    assert_eq!(
        bytes("ab", steps([write("a")]).repeat(steps([read("a"), write("b"), write("a")]))),
        2
    );
}

#[test]
fn a_loop_may_not_run_at_all() {
    assert_eq!(
        bytes("ab", steps([write("a"), write("b")]).repeat(steps([write("a")])).step(read("a"))),
        2
    );
}

#[test]
fn an_asynchronous_step_holds_its_buffers_until_awaited() {
    let store = || steps([write("a"), read("a").asynchronous("stored")]);
    assert_eq!(bytes("ab", store().step(write("b")).wait("stored")), 2);
    assert_eq!(bytes("ab", store().wait("stored").step(write("b"))), 1);
    assert_eq!(bytes("ab", store().step(write("b"))), 2);
    assert_eq!(bytes("ab", Program::new().repeat(store()).wait("stored").step(write("b"))), 2);
    assert_eq!(bytes("ab", Program::new().repeat(store()).wait_all("stored").step(write("b"))), 1);
}

#[test]
fn roles_conflict_unless_a_barrier_orders_them() {
    let (first, second) = (|| steps([write("a")]), |before: Program| before.step(write("b")));
    let together = |x, y| Program::new().roles([("x", x), ("y", y)]);
    assert_eq!(bytes("ab", together(first(), second(Program::new()))), 2);
    assert_eq!(
        bytes("ab", together(first().signal("done"), second(Program::new().wait("done")))),
        1
    );
    assert_eq!(bytes("ab", together(first().sync("all"), second(Program::new().sync("all")))), 1);
    assert_eq!(bytes("ab", second(together(first(), Program::new()))), 1);
}

#[test]
fn roles_in_loops_need_a_barrier_each_way() {
    let pipeline = |lead: Option<usize>| {
        let open =
            (0..lead.unwrap_or(0)).fold(Program::new(), |program, _| program.signal("empty"));
        let wait = if lead.is_some() { Program::new().wait("empty") } else { Program::new() };
        let producer = Program::new().repeat(wait.step(write("a")).signal("full"));
        let consumer =
            Program::new().repeat(Program::new().wait("full").step(write("b")).signal("empty"));
        open.roles([("producer", producer), ("consumer", consumer)])
    };
    assert_eq!(
        [None, Some(1), Some(2), Some(6)].map(|lead| bytes("ab", pipeline(lead))),
        [2, 1, 2, 2]
    );
    refused(plan("ab", pipeline(Some(0))), "deadlocks at the barrier \"empty\"");
}

#[test]
fn roles_with_too_many_interleavings_to_list_are_still_planned() {
    let name = |role: u64, nth: u64| format!("{role}.{nth}");
    let role = |role| (format!("role {role}"), steps((0..4).map(|nth| write(&name(role, nth)))));
    let buffers =
        (0..10).flat_map(|role| (0..4).map(move |nth| Buffer::bytes(name(role, nth), 1 + nth)));
    let plan = planner(buffers)
        .program(Program::new().roles((0..10).map(role)))
        .capacity(100)
        .solve()
        .unwrap();
    assert_eq!((plan.shared_bytes(), plan.is_optimal()), (40, true));
}

#[test]
fn wrong_programs_are_refused() {
    refused(
        plan("a", steps([read("z")])),
        "step \"read z\": no buffer, view or choice is named \"z\"",
    );
    refused(plan("a", Program::new().view("a", "a")), "taken");
    refused(plan("a", Program::new().view("v", "v")), "leads to no buffer");
    refused(plan("a", Program::new().wait("never")), "nothing signals the barrier \"never\"");
    refused(plan("a", Program::new().sync("once").wait("once")), "awaited more often");
    refused(
        plan("a", Program::new().roles([("x", Program::new().roles([("y", Program::new())]))])),
        "roles of its own",
    );
    refused(
        plan("a", (0..15).fold(steps([write("a")]), |body, _| Program::new().repeat(body))),
        "limit",
    );
    refused(
        planner([Buffer::bytes("a", 1).live(0..1)]).program(Program::new()).solve(),
        "the program decides",
    );
}
