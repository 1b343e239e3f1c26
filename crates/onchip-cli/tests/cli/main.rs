//! The `onchip` command, run as its users run it.

mod attention;
mod bad_input;
mod commands;
mod edge;
mod fuzzing;
mod kernel_cache;
mod kernels;
mod layers;
mod plan;
mod serving;
mod support;
