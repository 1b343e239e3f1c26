//! What a buffer holds.

mod banks;
mod element;
mod layout;
mod swizzle;
mod tensor;

use std::fmt;

pub use banks::Access;
pub use element::Element;
pub use layout::Layout;
pub use swizzle::Swizzle;
pub use tensor::Tensor;

use crate::limits::MAX_BYTES;
use crate::{Error, Result};

/// What a buffer holds, which decides its size and least alignment.
///
/// An [`Element`] converts to a scalar, and a [`Tensor`] to itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type(Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Bytes(u64),
    Barriers(u64),
    Scalar(Element),
    Array(Box<Type>, u64),
    Struct(Vec<(String, Type)>),
    Tensor(Box<Tensor>),
}

fn within_limit(bytes: u64) -> Result<u64> {
    if bytes > MAX_BYTES {
        return Err(Error::invalid(format!(
            "its size is beyond the limit of {MAX_BYTES} bytes (16 TiB)"
        )));
    }
    Ok(bytes)
}

/// The extent of `count` things, each `stride` after the one before, with no padding after the last.
pub(crate) fn repeated(size: u64, stride: u64, count: u64) -> Result<u64> {
    within_limit(
        count.checked_sub(1).map_or(0, |others| stride.saturating_mul(others).saturating_add(size)),
    )
}

impl Type {
    /// Untyped bytes.
    pub fn bytes(count: u64) -> Self {
        Self(Kind::Bytes(count))
    }

    /// `count` mbarriers of 8 bytes each.
    pub fn barriers(count: u64) -> Self {
        Self(Kind::Barriers(count))
    }

    /// `count` of a type, each aligned. Scalars narrower than a byte are packed.
    pub fn array(item: impl Into<Self>, count: u64) -> Self {
        match item.into() {
            Self(Kind::Scalar(element)) => Tensor::new(element, [count]).into(),
            item => Self(Kind::Array(Box::new(item), count)),
        }
    }

    /// Named fields, laid out as C does: in order, each aligned, and padded to the largest alignment.
    pub fn structure<N: Into<String>>(fields: impl IntoIterator<Item = (N, Self)>) -> Self {
        Self(Kind::Struct(fields.into_iter().map(|(name, ty)| (name.into(), ty)).collect()))
    }

    /// The size in bytes. It is an error if the type is too large or its options exclude each other.
    pub fn size(&self) -> Result<u64> {
        match &self.0 {
            Kind::Bytes(count) => within_limit(*count),
            Kind::Barriers(count) => repeated(8, 8, *count),
            Kind::Scalar(element) => Ok(element.alignment()),
            Kind::Tensor(tensor) => tensor.size(),
            Kind::Array(item, count) => {
                let size = item.size()?;
                repeated(size, size.next_multiple_of(item.alignment()), *count)
            }
            Kind::Struct(fields) => {
                let end = fields.iter().try_fold(0u64, |end, (_, ty)| {
                    within_limit(end.next_multiple_of(ty.alignment()) + ty.size()?)
                });
                Ok(end?.next_multiple_of(self.alignment()))
            }
        }
    }

    /// The least alignment in bytes.
    pub fn alignment(&self) -> u64 {
        match &self.0 {
            Kind::Bytes(_) => 1,
            Kind::Barriers(_) => 8,
            Kind::Scalar(element) => element.alignment(),
            Kind::Tensor(tensor) => tensor.alignment(),
            Kind::Array(item, _) => item.alignment(),
            Kind::Struct(fields) => fields.iter().map(|(_, ty)| ty.alignment()).max().unwrap_or(1),
        }
    }

    /// A struct's fields, nested ones as `outer.inner`, each with its offset. For an array, its first item's.
    pub fn fields(&self) -> Result<Vec<(String, u64)>> {
        self.size()?;
        let (mut found, mut end) = (Vec::new(), 0u64);
        match &self.0 {
            Kind::Array(item, _) => return item.fields(),
            Kind::Struct(fields) => {
                for (name, ty) in fields {
                    let offset = end.next_multiple_of(ty.alignment());
                    found.push((name.clone(), offset));
                    found.extend(
                        ty.fields()?
                            .into_iter()
                            .map(|(inner, at)| (format!("{name}.{inner}"), offset + at)),
                    );
                    end = offset + ty.size()?;
                }
            }
            _ => {}
        }
        Ok(found)
    }

    pub(crate) fn as_tensor(&self) -> Option<&Tensor> {
        if let Kind::Tensor(tensor) = &self.0 { Some(tensor) } else { None }
    }
}

impl From<Element> for Type {
    fn from(element: Element) -> Self {
        Self(Kind::Scalar(element))
    }
}

impl From<Tensor> for Type {
    fn from(tensor: Tensor) -> Self {
        Self(Kind::Tensor(Box::new(tensor)))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Bytes(_) => f.write_str("bytes"),
            Kind::Barriers(count) => write!(f, "mbarrier[{count}]"),
            Kind::Scalar(element) => write!(f, "{element}"),
            Kind::Tensor(tensor) => write!(f, "{tensor}"),
            Kind::Array(item, count) => write!(f, "{count} of {item}"),
            Kind::Struct(fields) => write!(f, "struct[{} fields]", fields.len()),
        }
    }
}
