//! A sketch of a kernel, from which lifetimes follow.

mod cliques;
mod liveness;
mod trace;

pub(crate) use cliques::cliques;
pub(crate) use liveness::Liveness;

/// One thing that a kernel does to its buffers. All that it names are live at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    name: String,
    reads: Vec<String>,
    writes: Vec<String>,
    completion: Option<String>,
}

fn names(names: impl IntoIterator<Item: Into<String>>) -> impl Iterator<Item = String> {
    names.into_iter().map(Into::into)
}

impl Step {
    /// A step that uses nothing yet. Its name labels the time axis of drawings.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), reads: Vec::new(), writes: Vec::new(), completion: None }
    }

    /// Buffers, views or choices whose contents it needs.
    #[must_use]
    pub fn reads(mut self, buffers: impl IntoIterator<Item: Into<String>>) -> Self {
        self.reads.extend(names(buffers));
        self
    }

    /// Buffers that it overwrites whole, so that what they held is dead.
    ///
    /// A write to a view, a choice or a buffer with several stages is taken as partial, and ends nothing.
    #[must_use]
    pub fn writes(mut self, buffers: impl IntoIterator<Item: Into<String>>) -> Self {
        self.writes.extend(names(buffers));
        self
    }

    /// Buffers that it reads and writes, such as accumulators.
    #[must_use]
    pub fn updates(self, buffers: impl IntoIterator<Item: Into<String>>) -> Self {
        let buffers: Vec<String> = names(buffers).collect();
        self.reads(&buffers).writes(buffers)
    }

    /// Makes the step asynchronous. It signals `barrier` when done, and uses its buffers until that is awaited.
    #[must_use]
    pub fn asynchronous(mut self, barrier: impl Into<String>) -> Self {
        self.completion = Some(barrier.into());
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Op {
    Step(Step),
    Signal(String),
    Wait(String),
    WaitAll(String),
    Loop(Vec<Op>),
    Roles(Vec<(String, Vec<Op>)>),
}

/// The order in which a kernel uses its buffers.
///
/// Two buffers may share memory only if the program orders every stretch in which one is needed before or
/// after every stretch in which the other is. A buffer that no step names is live throughout.
///
/// ```
/// use onchip_plan::{Buffer, Planner, Program, Step, Target};
///
/// let body = Program::new()
///     .step(Step::new("load").writes(["tile"]).asynchronous("loaded"))
///     .wait("loaded")
///     .step(Step::new("add").reads(["tile"]).updates(["sum"]));
/// let program = Program::new()
///     .step(Step::new("clear").writes(["sum"]))
///     .repeat(body)
///     .step(Step::new("convert").reads(["sum"]).writes(["out"]));
/// let buffers = ["tile", "sum", "out"].map(|name| Buffer::bytes(name, 4096));
/// let plan = Planner::new(&Target::unbounded()).buffers(buffers).program(program).solve()?;
/// assert_eq!(plan.shared_bytes(), 8192);
/// # Ok::<(), onchip_plan::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    ops: Vec<Op>,
    aliases: Vec<(String, Vec<String>)>,
}

impl Program {
    /// A program that does nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn then(mut self, op: Op) -> Self {
        self.ops.push(op);
        self
    }

    /// Names a part of a buffer. Using the view uses the buffer.
    #[must_use]
    pub fn view(self, name: impl Into<String>, buffer: impl Into<String>) -> Self {
        self.choice(name, [buffer])
    }

    /// Names one of several buffers, picked at run time. Using the choice uses them all.
    #[must_use]
    pub fn choice(
        mut self,
        name: impl Into<String>,
        buffers: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        self.aliases.push((name.into(), names(buffers).collect()));
        self
    }

    /// Adds a step.
    #[must_use]
    pub fn step(self, step: Step) -> Self {
        self.then(Op::Step(step))
    }

    /// Arrives at a barrier without waiting.
    #[must_use]
    pub fn signal(self, barrier: impl Into<String>) -> Self {
        self.then(Op::Signal(barrier.into()))
    }

    /// Waits at a barrier: a role's nth wait follows the nth signal of every role that signals it.
    #[must_use]
    pub fn wait(self, barrier: impl Into<String>) -> Self {
        self.then(Op::Wait(barrier.into()))
    }

    /// Waits for every asynchronous step that this role has started on the barrier.
    #[must_use]
    pub fn wait_all(self, barrier: impl Into<String>) -> Self {
        self.then(Op::WaitAll(barrier.into()))
    }

    /// Signals and waits, so that the roles that do so meet here.
    #[must_use]
    pub fn sync(self, barrier: impl Into<String>) -> Self {
        let barrier = barrier.into();
        self.signal(&barrier).wait(barrier)
    }

    /// Adds a loop. A value that crosses its iterations is live throughout it.
    ///
    /// A loop that uses a barrier is taken to run at least once, and as often as the others that use it.
    #[must_use]
    pub fn repeat(mut self, mut body: Self) -> Self {
        self.aliases.append(&mut body.aliases);
        self.then(Op::Loop(body.ops))
    }

    /// Adds named warp roles that start together, run at once and all end before what follows.
    #[must_use]
    pub fn roles<N: Into<String>>(mut self, roles: impl IntoIterator<Item = (N, Self)>) -> Self {
        let roles = roles.into_iter().map(|(name, mut role)| {
            self.aliases.append(&mut role.aliases);
            (name.into(), role.ops)
        });
        let roles = Op::Roles(roles.collect());
        self.then(roles)
    }
}
