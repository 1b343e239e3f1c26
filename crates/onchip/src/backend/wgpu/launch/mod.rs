//! From a call's steps to dispatches: scratch memory, bindings, and cutting what is too large for one.

mod bind;
mod grid;
mod rows;
mod steps;

pub(super) use grid::{Follow, Grid, Use};
#[cfg(test)]
pub(super) use rows::Relayout;
pub(super) use rows::{HEAD_MAJOR, ROW_MAJOR, is_aligned, permuted};
pub(super) use steps::{Steps, execute};
