//! The `onchip` command, run as its users run it.

mod attention;
mod bad_input;
mod commands;
mod kernels;
mod layers;
mod plan;
mod serving;
mod support;
