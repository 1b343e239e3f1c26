//! Every function against the f64 reference, on the CPU and, with the feature `cuda`, on a GPU.

mod bad_input;
mod paged;
mod support;
mod training;
