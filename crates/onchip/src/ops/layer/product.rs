//! The options and checks that the two kinds of matrix product share.

use super::axes;
use crate::error::{Result, ensure};
use crate::ops::operand::{self, MAX_SIZE, Named};
use crate::spec::Tiles;
use crate::spec::call::{Operand, Scratch};
use crate::tensor::{DType, Location, View, ViewMut};

#[derive(Debug, Default)]
pub(super) struct Options<'a> {
    pub bias: Option<View<'a>>,
    pub out_dtype: Option<DType>,
    pub tiles: Tiles,
    pub scratch: Option<ViewMut<'a>>,
}

impl Options<'_> {
    /// The type of a new output, for a left factor `input`.
    pub fn out_dtype(&self, input: Named<'_, '_>) -> Result<DType> {
        check_out_dtype("out_dtype", self.out_dtype.unwrap_or(input.1.dtype()), input)
    }

    /// Checks `out`, which is to have `shape`, and gives the bias, the tiles and the scratch memory.
    pub fn check(
        &self,
        input: Named<'_, '_>,
        out: &View<'_>,
        shape: &[usize],
        location: Location,
    ) -> Result<(Option<Operand>, Tiles, Option<Scratch>)> {
        let dtype = check_out_dtype("out", out.dtype(), input)?;
        Named("out", out)
            .typed(self.out_dtype.unwrap_or(dtype), ", as out_dtype says")?
            .shaped(shape, "that of the product")?;
        let bias = self.bias.as_ref().map(|bias| {
            let columns = shape[shape.len() - 1];
            axes::vector(
                Named("bias", bias),
                columns,
                "one for each column of the product",
                location,
            )
        });
        let scratch = operand::scratch(self.scratch.as_ref(), location)?;
        Ok((bias.transpose()?, self.tiles.check()?, scratch))
    }
}

fn check_out_dtype(name: &str, dtype: DType, Named(input, view): Named<'_, '_>) -> Result<DType> {
    ensure!(
        dtype == view.dtype() || dtype == DType::F32,
        WrongType,
        "{name} is {dtype}, but {input} is {}; a product has that type or f32",
        view.dtype()
    );
    Ok(dtype)
}

/// The right factor has the type of the left one, unless that is f32.
pub(super) fn check_types(left: Named<'_, '_>, right: Named<'_, '_>) -> Result<()> {
    let (Named(left, a), Named(right, b)) = (left.float()?, right.float()?);
    ensure!(
        a.dtype() == b.dtype() || a.dtype() == DType::F32,
        WrongType,
        "{left} is {}, but {right} is {}; give both one type, or convert {left} to f32",
        a.dtype(),
        b.dtype()
    );
    Ok(())
}

pub(super) fn check_sizes(sizes: &[usize]) -> Result<()> {
    let largest = sizes.iter().copied().fold(0, usize::max);
    ensure!(
        largest <= MAX_SIZE,
        InvalidInput,
        "the product has a side of {largest}, but the most is {MAX_SIZE}; split the call"
    );
    Ok(())
}

/// The methods of a builder that has `options`, `output_shape` and `dispatch`, and a left factor `$input`.
macro_rules! product_methods {
    ($input:ident) => {
        /// Adds floats `[N]`, of any type, to each row of the result.
        pub fn bias(mut self, bias: View<'a>) -> Self {
            self.options.bias = Some(bias);
            self
        }

        #[doc = concat!("The type of the result: that of `", stringify!($input), "`, which is the default, or f32.")]
        pub fn out_dtype(mut self, dtype: DType) -> Self {
            self.options.out_dtype = Some(dtype);
            self
        }

        /// Overrides the device's choice of tiles.
        pub fn tiles(mut self, tiles: Tiles) -> Self {
            self.options.tiles = tiles;
            self
        }

        /// Lends u8 memory of at least [`Report::scratch_bytes`], so that the call allocates none.
        pub fn scratch(mut self, scratch: ViewMut<'a>) -> Self {
            self.options.scratch = Some(scratch);
            self
        }

        /// Checks the two factors against each other, and gives the shape of the result.
        pub fn output_shape(&self) -> Result<Vec<usize>> {
            Ok(self.shape()?.to_vec())
        }

        /// Multiplies into a new buffer.
        pub fn run(self, device: &Device) -> Result<Buffer> {
            let shape = self.shape()?;
            let dtype = self.options.out_dtype(Named(stringify!($input), &self.$input))?;
            let mut out = Buffer::zeros(device, dtype, &shape)?;
            self.run_into(device, out.view_mut())?;
            Ok(out)
        }

        #[doc = concat!("Multiplies into the caller's memory, which has the type of `", stringify!($input), "` or is f32.")]
        pub fn run_into(self, device: &Device, out: ViewMut<'_>) -> Result<Report> {
            self.dispatch(device, &out.view(), Action::Run)
        }

        /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
        pub fn prepare(&self, device: &Device, out: View<'_>) -> Result<Report> {
            self.dispatch(device, &out, Action::Prepare)
        }
    };
}

pub(super) use product_methods;
