//! The planner. Descriptions and plans cross as JSON, in the formats that its files have.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use onchip_plan::{Access, ErrorKind, Handle, Planner, Target, Tensor};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::device::Device;

pyo3::import_exception!(onchip.plan._result, CannotFitError);
pyo3::import_exception!(onchip.plan._result, NotFoundError);

fn raise(error: onchip_plan::Error) -> PyErr {
    let details = (error.to_string(), error.shortfall(), error.peak().to_vec());
    match error.kind() {
        ErrorKind::Invalid => PyValueError::new_err(details.0),
        ErrorKind::Io(cause) => std::io::Error::new(cause, details.0).into(),
        ErrorKind::CannotFit => CannotFitError::new_err(details),
        ErrorKind::NotFound => NotFoundError::new_err(details),
        _ => PyRuntimeError::new_err(details.0),
    }
}

/// A chip, by its name or as an open device reports it.
#[derive(FromPyObject)]
pub enum Chip {
    Named(String),
    InHand(Py<Device>),
}

impl Chip {
    pub fn target(&self) -> PyResult<Target> {
        match self {
            Self::Named(name) => name.parse().map_err(raise),
            Self::InHand(device) => device.get().0.target().ok_or_else(|| {
                PyValueError::new_err(
                    "the device is a CPU, which has no memory to plan; name a chip such as sm_90a",
                )
            }),
        }
    }
}

/// The names of the built-in targets.
#[pyfunction]
pub fn plan_targets() -> Vec<String> {
    Target::known().iter().map(Target::to_string).collect()
}

/// A target's figures.
#[pyfunction]
pub fn plan_target(py: Python<'_>, chip: Chip) -> PyResult<Bound<'_, PyDict>> {
    let (target, fields) = (chip.target()?, PyDict::new(py));
    fields.set_item("name", target.name())?;
    fields.set_item("bytes_per_block", target.bytes_per_block())?;
    fields.set_item("bytes_per_sm", target.bytes_per_sm())?;
    fields.set_item("reserved_bytes", target.reserved_bytes())?;
    fields.set_item("max_threads_per_block", target.max_threads_per_block())?;
    fields.set_item("tensor_columns", target.tensor_columns())?;
    Ok(fields)
}

/// A description as JSON, or a file that holds one.
#[derive(FromPyObject)]
pub enum Source {
    Json(Vec<u8>),
    File(PathBuf),
}

/// A solved plan.
#[pyclass(frozen, module = "onchip._native")]
pub struct Plan(onchip_plan::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn solve(
        py: Python<'_>,
        source: Source,
        chip: Option<Chip>,
        capacity: Option<u64>,
        seconds: Option<f64>,
        minimize: bool,
        reuse: Option<bool>,
    ) -> PyResult<Self> {
        let target = chip.map(|chip| chip.target()).transpose()?;
        let solve = || {
            let planner = match source {
                Source::Json(text) => Planner::from_json(text),
                Source::File(path) => Planner::from_file(path),
            };
            let planner = target.iter().fold(planner?.minimize(minimize), Planner::target);
            let planner = capacity.into_iter().fold(planner, Planner::capacity);
            let planner = reuse.into_iter().fold(planner, Planner::reuse);
            match seconds {
                Some(seconds) => planner
                    .time_limit(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
                None => planner.default_time_limit(),
            }
            .solve()
        };
        py.detach(solve).map(Self).map_err(raise)
    }

    fn json(&self) -> String {
        self.0.to_json()
    }

    fn csv(&self) -> PyResult<String> {
        self.0.to_csv().map_err(raise)
    }

    fn svg(&self) -> String {
        self.0.to_svg()
    }

    fn table(&self) -> String {
        self.0.to_string()
    }

    fn constants(&self, language: &str) -> PyResult<String> {
        Ok(self.0.constants(language.parse().map_err(raise)?))
    }

    fn occupancy(&self, threads: u32, registers: Option<u32>) -> (u32, u32, String) {
        let occupancy = self.0.occupancy(threads, registers);
        (occupancy.blocks(), occupancy.warps(), occupancy.limiter().to_string())
    }
}

/// An access, by its name or as elements per lane and each lane's coordinates.
#[derive(FromPyObject)]
pub enum Pattern {
    Named(String),
    Lanes(u64, Vec<Vec<u64>>),
}

impl Pattern {
    fn access(self) -> PyResult<Access> {
        match self {
            Self::Named(name) => name.parse().map_err(raise),
            Self::Lanes(elements, coordinates) => Ok(Access::lanes(elements, coordinates)),
        }
    }
}

/// A tensor in shared memory.
#[pyclass(frozen, module = "onchip._native")]
pub struct Tile(Tensor);

#[pymethods]
impl Tile {
    /// From a description with one buffer.
    #[new]
    fn new(description: &[u8]) -> PyResult<Self> {
        let plan =
            Planner::from_json(description).and_then(|planner| planner.solve()).map_err(raise)?;
        let tensor = plan.placements().first().and_then(|placed| placed.tensor()).cloned();
        tensor.map(Self).ok_or_else(|| {
            PyValueError::new_err(
                "the buffer is no tensor in shared memory; give it a type and a shape",
            )
        })
    }

    fn bank_conflicts(&self, pattern: Pattern) -> PyResult<u64> {
        self.0.bank_conflicts(&pattern.access()?).map_err(raise)
    }

    /// A hardware swizzle's span, or any other's bits, base and shift.
    fn conflict_free_swizzle(&self, patterns: Vec<Pattern>) -> PyResult<Vec<u64>> {
        let accesses = patterns.into_iter().map(Pattern::access).collect::<PyResult<Vec<_>>>()?;
        Ok(match self.0.conflict_free_swizzle(&accesses).map_err(raise)? {
            onchip_plan::Swizzle::Xor { bits, base, shift } => {
                [bits, base, shift].map(u64::from).into()
            }
            hardware => vec![hardware.span()],
        })
    }
}

/// An incremental arena whose handles are numbers.
#[pyclass(module = "onchip._native")]
pub struct Arena {
    arena: onchip_plan::Arena,
    handles: HashMap<u64, Handle>,
}

impl Arena {
    fn handle(&self, number: u64) -> PyResult<Handle> {
        let handle = self.handles.get(&number).copied();
        handle.ok_or_else(|| {
            PyValueError::new_err(format!(
                "handle {number} is already freed, or belongs to another arena"
            ))
        })
    }
}

#[pymethods]
impl Arena {
    #[new]
    fn new(capacity: u64) -> Self {
        Self { arena: onchip_plan::Arena::new(capacity), handles: HashMap::new() }
    }

    fn allocate(&mut self, size: u64, alignment: u64) -> PyResult<u64> {
        let handle = self.arena.allocate(size, alignment).map_err(raise)?;
        self.handles.insert(handle.id(), handle);
        Ok(handle.id())
    }

    fn free(&mut self, number: u64) -> PyResult<()> {
        self.arena.free(self.handle(number)?).map_err(raise)?;
        self.handles.remove(&number);
        Ok(())
    }

    fn offset(&self, number: u64) -> PyResult<u64> {
        Ok(self.arena.range(self.handle(number)?).map_or(0, |range| range.start))
    }

    fn compact(&mut self) -> Vec<(u64, u64, u64, u64)> {
        self.arena
            .compact()
            .into_iter()
            .map(|moved| (moved.handle.id(), moved.from, moved.to, moved.size))
            .collect()
    }

    fn stats(&self) -> (u64, u64, u64, u64, u64, f64, u64, u64) {
        let s = self.arena.stats();
        (
            s.capacity,
            s.used,
            s.peak,
            s.high_water,
            s.largest_free,
            s.fragmentation,
            s.allocations,
            s.failures,
        )
    }
}
