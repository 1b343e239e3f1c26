//! Number formats, mask arithmetic and CPU kernels for onchip, without `std` or an allocator.

#![cfg_attr(not(test), no_std)]

mod band;
mod dropout;

pub use band::{Align, Band};
pub use dropout::{Dropout, DropoutStream};
