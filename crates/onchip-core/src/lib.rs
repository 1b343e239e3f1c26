//! Number formats, mask arithmetic and CPU kernels for onchip, without std or an allocator.
