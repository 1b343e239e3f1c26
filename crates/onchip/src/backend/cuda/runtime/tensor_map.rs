//! The descriptions through which TMA reads a tensor.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;

use cudarc::driver::sys;

use super::driver::{call, output};
use crate::error::Result;

/// A tensor with contiguous rows, read in boxes of one panel's width under the 128-byte swizzle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TiledTensor {
    pub address: u64,
    /// 4 or 5.
    pub rank: u32,
    /// From the innermost axis out; none is 0.
    pub sizes: [u64; 5],
    /// In bytes, for all axes but the innermost; multiples of 16.
    pub strides: [u64; 4],
    pub box_size: [u32; 2],
    /// Otherwise an element has two.
    pub single_bytes: bool,
}

type Map = [u64; 16];

thread_local! {
    /// A model's layers use the same few addresses over and over, and a map depends on nothing but its tensor.
    static RECENT: RefCell<VecDeque<(TiledTensor, Map)>> = const { RefCell::new(VecDeque::new()) };
}
const REMEMBERED: usize = 16;

pub(crate) fn encode(tensor: &TiledTensor) -> Result<Map> {
    RECENT.with_borrow_mut(|recent| {
        if let Some((_, map)) = recent.iter().find(|(known, _)| known == tensor) {
            return Ok(*map);
        }
        let map = ask_driver(tensor)?;
        recent.truncate(REMEMBERED - 1);
        recent.push_front((*tensor, map));
        Ok(map)
    })
}

fn ask_driver(tensor: &TiledTensor) -> Result<Map> {
    let box_size = [tensor.box_size[0], tensor.box_size[1], 1, 1, 1];
    let element = match tensor.single_bytes {
        true => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        false => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
    };
    // SAFETY: each array is as long as the highest rank asks for, and the address is only recorded.
    let map = unsafe {
        output(|map| {
            call!(cuTensorMapEncodeTiled(
                map,
                element,
                tensor.rank,
                std::ptr::without_provenance_mut(tensor.address as usize),
                tensor.sizes.as_ptr(),
                tensor.strides.as_ptr(),
                box_size.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        })?
    };
    Ok(map.opaque)
}
