//! The layer operations: their errors, the quantiser, and what the CPU promises beyond the conformance suite.

#[path = "../common/mod.rs"]
mod common;
mod cpu;
mod errors;
mod quantizer;
