//! The adapters of this machine, and what each offers.

use std::sync::OnceLock;

use wgpu::{Adapter, Backend, Backends, CooperativeScalarType, DeviceType, Features};

use super::gpu::ready;
use crate::backend::wgpu::tier::{Class, Matrices, Offer};
use crate::error::{Result, error};

const NVIDIA: u32 = 0x10de;

/// Real GPUs first, the discrete ones before the others.
fn adapters() -> &'static [Adapter] {
    static ADAPTERS: OnceLock<Vec<Adapter>> = OnceLock::new();
    ADAPTERS.get_or_init(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        let instance = wgpu::Instance::new(descriptor.with_env());
        let mut found = ready(instance.enumerate_adapters(Backends::PRIMARY)).unwrap_or_default();
        found.sort_by_key(class);
        found
    })
}

pub(crate) fn device_count() -> usize {
    adapters().len()
}

/// The number of the best adapter that is not software.
pub(crate) fn first_real_gpu() -> Option<usize> {
    adapters().iter().position(|adapter| class(adapter) != Class::Software)
}

pub(super) fn get(ordinal: usize) -> Result<&'static Adapter> {
    adapters().get(ordinal).ok_or_else(|| match device_count() {
        0 => error!(
            DeviceUnavailable,
            "no Metal, Vulkan or DirectX 12 adapter was found; install your GPU's driver, or use cpu"
        ),
        count => error!(
            DeviceUnavailable,
            "there is no wgpu:{ordinal}; the last adapter is wgpu:{}",
            count - 1
        ),
    })
}

fn class(adapter: &Adapter) -> Class {
    match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => Class::Discrete,
        DeviceType::Cpu => Class::Software,
        _ => Class::Integrated,
    }
}

pub(super) fn offer(adapter: &Adapter) -> Offer {
    let (info, limits, features) = (adapter.get_info(), adapter.limits(), adapter.features());
    let metal = info.backend == Backend::Metal;
    // wgpu reports 4 to 64 for every Metal device, but Apple's own all have 32.
    let apple = metal && info.name.starts_with("Apple");
    let subgroups = match apple {
        true => [32, 32],
        false => [info.subgroup_min_size as usize, info.subgroup_max_size as usize],
    };
    let shapes = adapter.cooperative_matrix_properties();
    let has_size = |&size: &u32| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [size; 3]
                && shape.ab_type == CooperativeScalarType::F16
                && shape.cr_type == CooperativeScalarType::F32
                && !shape.saturating_accumulation
        })
    };
    let needs =
        Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    // With narrower subgroups, lavapipe lists matrices and then refuses to open with them.
    let sizes = [16, 8].into_iter().filter(|&size| size as usize <= subgroups[1]);
    let size = sizes.filter(|_| features.contains(needs)).find(has_size);
    Offer {
        class: class(adapter),
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
        subgroups: features.contains(Features::SUBGROUP).then_some(subgroups),
        f16: features.contains(Features::SHADER_F16),
        narrows_to_even: info.backend == Backend::Vulkan && info.vendor == NVIDIA,
        matrices: size.map(|size| Matrices {
            size: size as usize,
            widest_subgroup: subgroups[1],
            scalar_pointers: metal,
        }),
    }
}
