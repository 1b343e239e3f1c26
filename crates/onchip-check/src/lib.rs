//! onchip's conformance suite: an f64 reference, test cases and tolerances.
//!
//! It sees only onchip's public API and shares no code with the kernels. [`Suite`] runs every case on a
//! device. To judge one call of your own, describe it as a [`Problem`] or a [`Layer`] and compare with its
//! [`Expected`].
//!
//! ```
//! use onchip::DType;
//! use onchip_check::{Expected, Problem, Random};
//!
//! let mut random = Random::new(7);
//! let [q, k, v] = [(); 3].map(|()| random.normal(DType::BF16, &[1, 16, 2, 64]));
//! let expected = Expected::of(&Problem::new(q, k, v));
//!
//! let zeros = vec![0.0; 16 * 2 * 64];
//! assert!(!expected.tensor("out").unwrap().compare(&zeros).passed());
//! ```

mod cases;
mod expected;
mod fuzz;
mod layer;
mod number;
mod problem;
mod random;
mod reference;
mod serving;
mod skip;
mod suite;
mod tensor;

pub use expected::{Comparison, Expected, ExpectedTensor};
#[doc(hidden)]
pub use fuzz::fuzz;
pub use layer::{Layer, Operation};
pub use problem::{Options, Problem};
pub use random::Random;
pub use serving::Serving;
#[doc(hidden)]
pub use skip::available;
#[doc(hidden)]
pub use suite::required_devices;
pub use suite::{Event, Outcome, Status, Suite, Summary};
pub use tensor::Tensor;
