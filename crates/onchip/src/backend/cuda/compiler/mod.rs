//! From a program's text to a CUBIN: NVRTC, and the cache on disk in front of it. Needs no GPU.

mod find;
mod nvrtc;
mod switch;
mod usage;

use onchip_plan::Target;

pub use find::add_search_root;
pub(crate) use nvrtc::Nvrtc;
pub use switch::allow_compiling;
pub use usage::Usage;

use crate::backend::disk::{Kind, Slot};
use crate::error::{Result, error};

/// Everything that the compiler reads.
pub(crate) struct Unit<'a> {
    /// Names the file in messages and in the cache.
    pub name: &'a str,
    pub source: &'a str,
    /// File names and their text.
    pub headers: Vec<(&'a str, &'a str)>,
    pub target: &'a Target,
}

pub(crate) struct Compiled {
    pub cubin: Vec<u8>,
    pub usage: Usage,
}

impl Unit<'_> {
    pub fn compile(&self) -> Result<Compiled> {
        switch::check(self.name)?;
        let nvrtc = Nvrtc::get()?;
        let (cubin, log) = nvrtc.compile(self, &self.options(nvrtc)?)?;
        Ok(Compiled { cubin, usage: Usage::from_log(&log) })
    }

    /// The CUBIN from the cache, or compiled and put there.
    pub fn cubin(&self) -> Result<Vec<u8>> {
        let entry = self.cache_entry()?;
        if let Some(cubin) = entry.load() {
            return Ok(cubin);
        }
        let cubin = self.compile()?.cubin;
        // A cache that cannot be written costs only time.
        let _ = entry.store(&cubin);
        Ok(cubin)
    }

    pub fn cache_entry(&self) -> Result<Slot> {
        let nvrtc = Nvrtc::get()?;
        let options = self.options(nvrtc)?;
        let version = format!("{:?}", nvrtc.version);
        let headers = self.headers.iter().flat_map(|&(name, text)| [name, text]);
        let inputs = [&version, self.source]
            .into_iter()
            .chain(options.iter().map(String::as_str))
            .chain(headers);
        Ok(Slot::new(Kind::Cubin, &format!("{}-{}", self.name, self.architecture()?), inputs))
    }

    fn architecture(&self) -> Result<String> {
        let (major, minor) = (self.target.compute_capability()).ok_or_else(|| {
            error!(
                Unsupported,
                "{} is no NVIDIA target; name one such as sm_90",
                self.target.name()
            )
        })?;
        // The "a" targets have the instructions that belong to one chip alone.
        let own_instructions = if matches!(major, 9..=11) { "a" } else { "" };
        Ok(format!("sm_{major}{minor}{own_instructions}"))
    }

    fn options(&self, nvrtc: &Nvrtc) -> Result<Vec<String>> {
        let mut options = vec![format!("--gpu-architecture={}", self.architecture()?)];
        options.extend(
            ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"]
                .map(String::from),
        );
        // NVRTC's own cache would start the driver and hide the assembler's report.
        options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".into()));
        Ok(options)
    }
}
