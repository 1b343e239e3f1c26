//! The `program` of a description.

use serde::Deserialize;

use crate::{Error, Program, Result, Step};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Operation {
    step: Option<String>,
    #[serde(default)]
    reads: Vec<String>,
    #[serde(default)]
    writes: Vec<String>,
    #[serde(default)]
    updates: Vec<String>,
    #[serde(rename = "async")]
    completion: Option<String>,
    signal: Option<String>,
    wait: Option<String>,
    wait_all: Option<String>,
    sync: Option<String>,
    #[serde(rename = "loop")]
    body: Option<Vec<Operation>>,
    role: Option<String>,
    #[serde(rename = "do")]
    work: Option<Vec<Operation>>,
}

impl Operation {
    fn check(&self) -> Result<()> {
        let named = [&self.step, &self.signal, &self.wait, &self.wait_all, &self.sync, &self.role];
        let names = || named.into_iter().flatten();
        let uses = [&self.reads, &self.writes, &self.updates]
            .into_iter()
            .any(|buffers| !buffers.is_empty());
        let fault = if names().count() + usize::from(self.body.is_some()) != 1 {
            "it needs exactly one of step, signal, wait, wait_all, sync, loop and role"
        } else if self.step.is_none() && (uses || self.completion.is_some()) {
            "only a step has reads, writes, updates or async"
        } else if self.role.is_some() != self.work.is_some() {
            "role and do go together"
        } else {
            return Ok(());
        };
        Err(Error::invalid(
            names().next().map_or(fault.into(), |name| format!("at {name:?}, {fault}")),
        ))
    }
}

/// Roles that stand next to each other run at once.
pub(super) fn program(operations: Vec<Operation>) -> Result<Program> {
    let (mut built, mut roles) = (Program::new(), Vec::new());
    let mut operations = operations.into_iter().zip(1..).peekable();
    while let Some((operation, number)) = operations.next() {
        operation.check().map_err(|error| error.within(format_args!("program entry {number}")))?;
        built = match operation {
            Operation { step: Some(name), reads, writes, updates, completion, .. } => {
                let step = Step::new(name).reads(reads).writes(writes).updates(updates);
                built.step(completion.into_iter().fold(step, Step::asynchronous))
            }
            Operation { signal: Some(barrier), .. } => built.signal(barrier),
            Operation { wait: Some(barrier), .. } => built.wait(barrier),
            Operation { wait_all: Some(barrier), .. } => built.wait_all(barrier),
            Operation { sync: Some(barrier), .. } => built.sync(barrier),
            Operation { role: Some(name), work, .. } => {
                let work = program(work.unwrap_or_default())
                    .map_err(|error| error.within(format_args!("role {name:?}")))?;
                roles.push((name, work));
                let more = operations.peek().is_some_and(|(next, _)| next.role.is_some());
                if more { built } else { built.roles(roles.drain(..)) }
            }
            Operation { body, .. } => built.repeat(program(body.unwrap_or_default())?),
        };
    }
    Ok(built)
}
