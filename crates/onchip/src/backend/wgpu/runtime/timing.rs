//! Timing work, by the GPU's clock where it has one.

use std::time::{Duration, Instant};

use wgpu::{BufferUsages, Features};

use super::gpu::Gpu;
use crate::backend::wgpu::tier::Class;
use crate::error::Result;

/// wgpu does not tell a cache's size. This is more than any GPU's last level.
const FLUSH_BYTES: usize = 256 << 20;

impl Gpu {
    pub fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let flush = match self.offer.class {
            Class::Software => 16,
            _ => FLUSH_BYTES.min(self.buffer_bytes),
        };
        let clock = self.device.features().contains(Features::TIMESTAMP_QUERY).then(|| {
            let ty = wgpu::QueryType::Timestamp;
            self.device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count: 2 })
        });
        let mut queue = self.queue()?;
        queue.clear(self.buffer(flush)?);
        queue.synchronize()?;
        clock.iter().for_each(|clock| queue.timestamp(clock, 0));
        drop(queue);

        let start = Instant::now();
        work()?;
        let mut queue = self.queue()?;
        clock.iter().for_each(|clock| queue.timestamp(clock, 1));
        queue.synchronize()?;
        let waited = start.elapsed();
        let Some(clock) = clock else { return Ok(waited) };

        let stamps = self.buffer_for(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        let mut ticks = [0_u64; 2];
        queue.resolve_timestamps(clock, stamps.clone());
        queue.read(&stamps, |bytes| ticks = bytemuck::pod_read_unaligned(bytes))?;
        let seconds_a_tick = f64::from(self.queue.get_timestamp_period()) * 1e-9;
        // Some drivers leave the stamp of an empty pass unwritten.
        Ok(match ticks {
            [first, last] if 0 < first && first < last => {
                Duration::from_secs_f64((last - first) as f64 * seconds_a_tick)
            }
            _ => waited,
        })
    }
}
