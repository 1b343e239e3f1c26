//! Plans a kernel's on-chip memory: shared memory and tensor memory.
