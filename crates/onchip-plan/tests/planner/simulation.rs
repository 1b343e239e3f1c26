//! Runs random programs on their plans, in random interleavings: no read may find its data overwritten.

use std::collections::HashMap;

use onchip_plan::{Buffer, Plan, Program, Step};

use crate::support::{Random, planner};

const BUFFERS: usize = 7;

#[derive(Clone, Copy, Debug)]
enum Op {
    Use { buffer: usize, writes: bool, barrier: Option<usize> },
    Signal(usize),
    Wait(usize),
}

/// What comes before its loop, the loop's body, and what comes after.
type Role = [Vec<Op>; 3];

/// Role `r` alone signals barriers `r` and `r + 2`; its asynchronous steps signal the second.
fn random_roles(random: &mut Random) -> [Role; 2] {
    let mut roles: [Role; 2] = Default::default();
    for part in [0, 1, 2] {
        let mut last_written = random.below(BUFFERS as u64) as usize;
        for _ in 0..random.below(7) {
            let (role, other) = (random.below(2) as usize, random.below(2) as usize);
            let writes = random.below(2) == 0;
            if writes || random.below(8) == 0 {
                last_written = random.below(BUFFERS as u64) as usize;
            }
            let barrier = (random.below(4) == 0).then_some(role + 2);
            roles[role][part].push(Op::Use { buffer: last_written, writes, barrier });
            roles[other][part].extend(barrier.map(Op::Wait));
            if random.below(4) > 0 {
                roles[role][part].push(Op::Signal(role));
                roles[1 - role][part].push(Op::Wait(role));
            }
        }
        // A signal that nothing awaits yet lets the other role run ahead.
        if random.below(4) == 0 {
            let role = random.below(2) as usize;
            roles[role][part].push(Op::Signal(role));
        }
    }
    roles
}

fn extend(program: Program, ops: &[Op]) -> Program {
    ops.iter().fold(program, |program, op| match *op {
        Op::Use { buffer, writes, barrier } => {
            let name = [buffer.to_string()];
            let step = if writes {
                Step::new("write").writes(name)
            } else {
                Step::new("read").reads(name)
            };
            program.step(
                barrier
                    .map(|barrier| barrier.to_string())
                    .into_iter()
                    .fold(step, Step::asynchronous),
            )
        }
        Op::Signal(barrier) => program.signal(barrier.to_string()),
        Op::Wait(barrier) => program.wait(barrier.to_string()),
    })
}

fn run(roles: &[Role; 2], plan: &Plan, trips: usize, random: &mut Random) {
    // Two roles, then the queues of their asynchronous steps. Each is run from its end.
    let mut threads: Vec<Vec<Op>> = roles
        .iter()
        .map(|[before, body, after]| [&before[..], &body.repeat(trips), after].concat())
        .collect();
    threads.iter_mut().for_each(|ops| ops.reverse());
    threads.resize(4, Vec::new());
    let (mut signalled, mut awaited) = ([0; 4], [[0; 4]; 2]);
    let (mut owners, mut written) = (HashMap::new(), [false; BUFFERS]);
    let eagerness = [0; 4].map(|_| 1 + random.below(3) * 20);
    loop {
        let is_ready = |&thread: &usize| match threads[thread].last() {
            Some(&Op::Wait(barrier)) => signalled[barrier] > awaited[thread][barrier],
            next => next.is_some(),
        };
        let Some(thread) =
            (0..4).filter(is_ready).max_by_key(|&thread| random.below(8 * eagerness[thread]))
        else {
            break;
        };
        match threads[thread].pop().unwrap() {
            op @ Op::Use { barrier: Some(_), .. } if thread < 2 => {
                threads[thread + 2].insert(0, op)
            }
            Op::Use { buffer, writes, barrier } => {
                let offset = plan.placements()[buffer].offset();
                if writes {
                    owners.insert(offset, buffer);
                    written[buffer] = true;
                }
                assert!(
                    !written[buffer] || owners[&offset] == buffer,
                    "{buffer} is lost in {trips} trips of {roles:?}"
                );
                barrier.inspect(|&barrier| signalled[barrier] += 1);
            }
            Op::Signal(barrier) => signalled[barrier] += 1,
            Op::Wait(barrier) => awaited[thread][barrier] += 1,
        }
    }
    assert!(threads.iter().all(Vec::is_empty), "deadlock");
}

#[test]
fn no_interleaving_loses_data() {
    let mut random = Random(1);
    let mut shared = 0;
    for _ in 0..3000 {
        let roles = random_roles(&mut random);
        let role = |[before, body, after]: &Role| {
            extend(extend(Program::new(), before).repeat(extend(Program::new(), body)), after)
        };
        let program = Program::new().roles([("x", role(&roles[0])), ("y", role(&roles[1]))]);
        let plan = planner((0..BUFFERS).map(|name| Buffer::bytes(name.to_string(), 1)))
            .program(program)
            .solve()
            .unwrap();
        shared += usize::from(plan.shared_bytes() < BUFFERS as u64);
        for trips in [1, 1, 2, 2, 3, 3, 5, 12] {
            run(&roles, &plan, trips, &mut random);
        }
    }
    assert!(shared > 1000, "only {shared} plans reuse memory");
}
