//! What the conformance suite cannot see: other systems' shading languages, and the queue's own behaviour.

mod runtime;
mod translation;
