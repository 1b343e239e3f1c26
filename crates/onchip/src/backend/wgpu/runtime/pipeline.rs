//! Compiling shaders, once for each adapter, and keeping the driver's code on disk.
#![allow(unsafe_code)]

use std::sync::Arc;

use wgpu::{BindGroupLayout, BindingType, BufferBindingType, ComputePipeline, PipelineCache};

use super::gpu::{Gpu, ready};
use crate::backend::disk::{Kind, Slot};
use crate::backend::wgpu::shader::Shader;
use crate::error::{Result, error};
use crate::spec::{KernelInfo, Occupancy, Report};

pub(super) struct Compiled {
    pub pipeline: ComputePipeline,
    pub layout: BindGroupLayout,
}

/// A shader that is ready to launch.
pub(crate) struct Pipeline {
    pub shader: Shader,
    info: Arc<KernelInfo>,
    pub(super) compiled: Arc<Compiled>,
}

impl Pipeline {
    pub fn report(&self, scratch_bytes: usize) -> Report {
        Report { kernel: Arc::clone(&self.info), scratch_bytes }
    }
}

impl Gpu {
    pub fn compile(&self, shader: Shader) -> Result<Pipeline> {
        self.check()?;
        let (text, info) = (shader.text(), &self.info);
        let adapter = [info.name.as_str(), &info.driver, &info.driver_info];
        let slot = Slot::new(
            Kind::Pipeline,
            &format!("{}-{}", shader.name, info.backend),
            adapter.into_iter().chain([text.as_str()]),
        );
        let compiled = self.compiled.get(slot.key().into(), || {
            let stored = slot.load();
            let mut details = String::new();
            let built = self.watched(|| {
                let cache = self.driver_cache(stored.as_deref());
                (self.build(&shader, &text, cache.as_ref(), &mut details), cache)
            });
            self.check()?;
            let (compiled, cache) = built.map_err(|cause| {
                let mend = match shader.tier.is_baseline() {
                    true => "use another device",
                    false => "force the baseline family, or use another device",
                };
                error!(
                    Compile,
                    "{} did not compile on {}; {mend}\n{cause}{details}",
                    shader.label(),
                    info.name
                )
            })?;
            if let Some(code) =
                cache.filter(|_| stored.is_none()).and_then(|cache| cache.get_data())
            {
                // A cache that cannot be written costs only time.
                let _ = slot.store(&code);
            }
            Ok(Arc::new(compiled))
        })?;
        let info = KernelInfo::new(shader.label(), shader.tier.name, Some(shader.workgroup_bytes))
            .occupying(Occupancy { threads: shader.threads, blocks: None, fraction: None });
        Ok(Pipeline { shader, info: Arc::new(info), compiled })
    }

    /// Only Vulkan has one. Metal and DirectX keep caches of their own.
    fn driver_cache(&self, data: Option<&[u8]>) -> Option<PipelineCache> {
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
        // SAFETY: the data came from `get_data` for this adapter and driver, and passed its checksum.
        let create = || unsafe { self.device.create_pipeline_cache(&descriptor) };
        self.device.features().contains(wgpu::Features::PIPELINE_CACHE).then(create)
    }

    /// `details` gets what the translator has to say, which wgpu leaves out of its errors.
    fn build(
        &self,
        shader: &Shader,
        text: &str,
        cache: Option<&PipelineCache>,
        details: &mut String,
    ) -> Compiled {
        let (device, label) = (&self.device, Some(shader.name));
        // A counter in every loop would stop the driver from unrolling, and so push tiles out of registers.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        let source = wgpu::ShaderSource::Wgsl(text.into());
        // SAFETY: every loop of these shaders counts up to a bound. Accesses stay checked.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let messages =
            ready(module.get_compilation_info()).into_iter().flat_map(|info| info.messages);
        details.extend(messages.map(|message| message.message));
        // Inputs are bound writable too, since one buffer cannot be both and may hold an output as well.
        let entry = |binding| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: BindingType::Buffer {
                ty: match binding {
                    0 => BufferBindingType::Uniform,
                    _ => BufferBindingType::Storage { read_only: false },
                },
                has_dynamic_offset: binding == 0,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..=shader.bindings() as u32).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let layouts = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layouts),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache,
        });
        Compiled { pipeline, layout }
    }
}
