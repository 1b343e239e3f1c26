//! The planner through its public API.

mod arena;
mod brute_force;
#[cfg(feature = "files")]
mod csv;
#[cfg(feature = "files")]
mod descriptions;
mod output;
mod placement;
mod programs;
mod scale;
mod simulation;
mod support;
mod targets;
mod tensor_memory;
mod types;
