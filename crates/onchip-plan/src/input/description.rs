//! The top level of a TOML or JSON description.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::number::Size;
use super::program::{Operation, program};
use super::types::BufferSpec;
use crate::{Error, Planner, Result, Target};

const VERSION: u32 = 1;

/// What every version has in common.
#[derive(Deserialize)]
pub(super) struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    version: Option<u32>,
    target: Option<String>,
    capacity: Option<Size>,
    reserved: Option<Size>,
    multiprocessor: Option<Multiprocessor>,
    tensor_columns: Option<u64>,
    column_alignment: Option<u64>,
    threads: Option<u32>,
    registers: Option<u32>,
    reuse: Option<bool>,
    #[serde(default)]
    buffer: Vec<BufferSpec>,
    #[serde(default)]
    views: BTreeMap<String, String>,
    #[serde(default)]
    choices: BTreeMap<String, Vec<String>>,
    program: Option<Vec<Operation>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Multiprocessor {
    bytes: Size,
    blocks: u32,
    threads: u32,
}

impl Description {
    /// A file that does not parse may be of a later version, which is then the better thing to say.
    pub fn build(
        parsed: Result<Self>,
        versioned: impl FnOnce() -> Option<Versioned>,
    ) -> Result<Planner> {
        let version = parsed
            .as_ref()
            .map_or_else(|_| versioned().map(|file| file.version), |file| file.version);
        if let Some(other) = version.filter(|&version| version != VERSION) {
            return Err(Error::invalid(format!(
                "it is of format version {other}, and this release reads version {VERSION}: upgrade onchip"
            )));
        }
        parsed?.planner()
    }

    fn target(&self) -> Result<Target> {
        let mut target = self.target.as_deref().map_or(Ok(Target::unbounded()), str::parse)?;
        if let Some(Multiprocessor { bytes, blocks, threads }) = self.multiprocessor {
            let name = if self.target.is_some() { target.name() } else { "custom" }.to_owned();
            target = target.with_multiprocessor(bytes.0, blocks, threads).with_name(name);
        }
        let capacity = self.capacity.map_or(target.bytes_per_block(), |size| size.0);
        let reserved = self.reserved.map_or(target.reserved_bytes(), |size| size.0);
        let columns = self.tensor_columns.unwrap_or(target.tensor_columns());
        Ok(target
            .with_bytes_per_block(capacity)
            .with_reserved_bytes(reserved)
            .with_tensor_columns(columns))
    }

    fn planner(self) -> Result<Planner> {
        let mut planner = Planner::new(&self.target()?).reuse(self.reuse.unwrap_or(true));
        if let Some(columns) = self.column_alignment {
            planner = planner.column_alignment(columns);
        }
        match (self.threads, self.registers) {
            (Some(threads), registers) => planner = planner.block(threads, registers),
            (None, Some(_)) => {
                return Err(Error::invalid("registers tell nothing without threads: give both"));
            }
            (None, None) => {}
        }
        for spec in &self.buffer {
            planner = planner.buffer(spec.buffer().map_err(|error| error.in_buffer(&spec.name))?);
        }
        match self.program {
            Some(operations) => {
                let viewed = self
                    .views
                    .into_iter()
                    .fold(program(operations)?, |program, (name, of)| program.view(name, of));
                Ok(planner.program(
                    self.choices
                        .into_iter()
                        .fold(viewed, |program, (name, of)| program.choice(name, of)),
                ))
            }
            None if self.views.is_empty() && self.choices.is_empty() => Ok(planner),
            None => Err(Error::invalid(
                "views and choices are for a program's steps: add a program, or remove them",
            )),
        }
    }
}
