//! A `[[buffer]]` of a description.

use serde::Deserialize;

use super::number::Size;
use crate::limits::MAX_DEPTH;
use crate::{Access, Buffer, Error, Half, Result, Swizzle, Tensor, Type};

/// A buffer, or a field of one, which has only the keys that make a type.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BufferSpec {
    pub name: String,
    #[serde(alias = "size")]
    bytes: Option<Size>,
    barriers: Option<u64>,
    fields: Option<Vec<BufferSpec>>,
    #[serde(rename = "type")]
    element: Option<String>,
    compute: Option<String>,
    shape: Option<Vec<u64>>,
    layout: Option<String>,
    pad: Option<u64>,
    swizzle: Option<SwizzleSpec>,
    access: Option<Vec<String>>,
    count: Option<u64>,
    space: Option<SpaceSpec>,
    stages: Option<u64>,
    #[serde(alias = "alignment")]
    align: Option<Size>,
    live: Option<Vec<u64>>,
    gaps: Option<Vec<Vec<u64>>>,
    offset: Option<Size>,
    overlay: Option<String>,
    half: Option<HalfSpec>,
    same_half_as: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum SpaceSpec {
    Shared,
    Tensor,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum HalfSpec {
    Lower,
    Upper,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a swizzle is 32, 64, 128, \"auto\" or [bits, base, shift]")]
enum SwizzleSpec {
    Span(u64),
    Word(String),
    Xor([u8; 3]),
}

/// Refuses the first of these keys that is present.
fn forbid(keys: &[(&str, bool)], reason: &str) -> Result<()> {
    keys.iter()
        .find(|key| key.1)
        .map_or(Ok(()), |(key, _)| Err(Error::invalid(format!("remove `{key}`: {reason}"))))
}

fn steps(pair: &[u64]) -> Result<std::ops::Range<u64>> {
    match *pair {
        [start, end] => Ok(start..end),
        _ => Err(Error::invalid(format!(
            "{pair:?} is no range of steps: write [start, end], the end excluded"
        ))),
    }
}

impl BufferSpec {
    fn arrangement_keys(&self) -> [(&str, bool); 5] {
        [
            ("compute", self.compute.is_some()),
            ("layout", self.layout.is_some()),
            ("pad", self.pad.is_some()),
            ("swizzle", self.swizzle.is_some()),
            ("access", self.access.is_some()),
        ]
    }

    fn placement_keys(&self) -> [(&str, bool); 9] {
        [
            ("space", self.space.is_some()),
            ("stages", self.stages.is_some()),
            ("align", self.align.is_some()),
            ("live", self.live.is_some()),
            ("gaps", self.gaps.is_some()),
            ("offset", self.offset.is_some()),
            ("overlay", self.overlay.is_some()),
            ("half", self.half.is_some()),
            ("same_half_as", self.same_half_as.is_some()),
        ]
    }

    fn tensor(&self, element: &str) -> Result<Tensor> {
        let mut tensor = match (&self.shape, &self.layout) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("remove `shape`: a layout has its own"));
            }
            (None, Some(layout)) => Tensor::with_layout(element.parse()?, layout.parse()?),
            (shape, None) => Tensor::new(element.parse()?, shape.clone().unwrap_or_default()),
        };
        tensor = tensor.pad(self.pad.unwrap_or(0));
        if let Some(compute) = &self.compute {
            tensor = tensor.computed_as(compute.parse()?);
        }
        let swizzle = match (&self.swizzle, &self.access) {
            (Some(SwizzleSpec::Word(word)), Some(accesses))
                if word.eq_ignore_ascii_case("auto") && self.pad.is_none() =>
            {
                tensor.conflict_free_swizzle(
                    &accesses.iter().map(|text| text.parse()).collect::<Result<Vec<Access>>>()?,
                )?
            }
            (None | Some(SwizzleSpec::Span(0)), None) => Swizzle::None,
            (Some(SwizzleSpec::Span(32)), None) => Swizzle::B32,
            (Some(SwizzleSpec::Span(64)), None) => Swizzle::B64,
            (Some(SwizzleSpec::Span(128)), None) => Swizzle::B128,
            (&Some(SwizzleSpec::Xor([bits, base, shift])), None) => {
                Swizzle::Xor { bits, base, shift }
            }
            _ => {
                return Err(Error::invalid(
                    "a swizzle is 32, 64, 128 or [bits, base, shift]; or it is \"auto\", with no pad and with a list such as \
                     access = [\"matrix\", \"row:8\"]",
                ));
            }
        };
        Ok(tensor.swizzle(swizzle))
    }

    fn ty(&self, depth: usize) -> Result<Type> {
        let is_arranged = self.shape.is_some() || self.arrangement_keys().iter().any(|key| key.1);
        if self.element.is_none() && is_arranged {
            return Err(Error::invalid("it is laid out as a tensor, so give its element `type`"));
        }
        let ty = match (self.bytes, self.barriers, &self.fields, &self.element) {
            (Some(size), None, None, None) => Type::bytes(size.0),
            (None, Some(count), None, None) => Type::barriers(count),
            (None, None, None, Some(element)) if is_arranged => self.tensor(element)?.into(),
            (None, None, None, Some(element)) => element.parse::<crate::Element>()?.into(),
            (None, None, Some(_), None) if depth == MAX_DEPTH => {
                return Err(Error::invalid(format!("fields nest beyond the limit of {MAX_DEPTH}")));
            }
            (None, None, Some(fields), None) => {
                let typed = fields.iter().map(|field| {
                    let ty = forbid(&field.placement_keys(), "it belongs to the buffer")
                        .and_then(|()| field.ty(depth + 1));
                    Ok((
                        field.name.as_str(),
                        ty.map_err(|error| error.within(format_args!("field {:?}", field.name)))?,
                    ))
                });
                Type::structure(typed.collect::<Result<Vec<_>>>()?)
            }
            _ => {
                return Err(Error::invalid(
                    "it needs exactly one of `bytes`, `barriers`, `type` and `fields`",
                ));
            }
        };
        Ok(self.count.into_iter().fold(ty, Type::array))
    }

    fn tile(&self) -> Result<Buffer> {
        let others = [
            ("bytes", self.bytes.is_some()),
            ("barriers", self.barriers.is_some()),
            ("fields", self.fields.is_some()),
        ];
        let keys =
            [&self.arrangement_keys()[..], &others, &[("count", self.count.is_some())]].concat();
        forbid(&keys, "a tile of tensor memory has only a type and a shape")?;
        match (&self.element, self.shape.as_deref()) {
            (Some(element), Some(&[rows, columns])) => {
                Ok(Buffer::tensor_memory(&self.name, element.parse()?, rows, columns))
            }
            _ => Err(Error::invalid(
                "a tile of tensor memory needs a `type` and a `shape` of [rows, columns]",
            )),
        }
    }

    pub fn buffer(&self) -> Result<Buffer> {
        let mut buffer = if self.space == Some(SpaceSpec::Tensor) {
            self.tile()?
        } else {
            Buffer::new(&self.name, self.ty(0)?)
        };
        buffer = buffer.stages(self.stages.unwrap_or(1)).align(self.align.map_or(1, |size| size.0));
        buffer.live = self.live.as_deref().map(steps).transpose()?;
        for gap in self.gaps.iter().flatten() {
            buffer = buffer.gap(steps(gap)?);
        }
        buffer.half = self.half.map(|half| match half {
            HalfSpec::Lower => Half::Lower,
            HalfSpec::Upper => Half::Upper,
        });
        buffer.partner.clone_from(&self.same_half_as);
        let offset = self.offset.map(|size| size.0);
        Ok(match &self.overlay {
            Some(host) => buffer.overlay(host, offset.unwrap_or(0)),
            None => offset.into_iter().fold(buffer, Buffer::at),
        })
    }
}
