//! NVIDIA's run-time compiler, loaded when it is first needed.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::Library;

use super::{Unit, find};
use crate::backend::cuda::runtime::driver_version;
use crate::backend::lazy::Lazy;
use crate::error::{Result, ensure, error};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut c_char) -> c_int;

const INVALID_OPTION: c_int = 5;

pub(crate) struct Nvrtc {
    pub version: (u32, u32),
    pub path: PathBuf,
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (Size, Read),
    cubin: (Size, Read),
    /// Keep the functions above alive.
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static LOADED: Lazy<Nvrtc> = Lazy::new();
        LOADED.get(Self::find)
    }

    fn find() -> Result<Self> {
        // 12.0 lacks some of the kernels' assembly.
        const OLDEST: (u32, u32) = (12, 1);
        // A driver cannot run the code of a later major version.
        let newest = driver_version().map_or(u32::MAX, |(major, _)| major);
        let mut passed_over = None;
        for path in find::candidates() {
            match Self::load(&path) {
                Ok(nvrtc) if nvrtc.version >= OLDEST && nvrtc.version.0 <= newest => {
                    return Ok(nvrtc);
                }
                Ok(Self { version: version @ (major, minor), .. }) => {
                    let fault =
                        if version < OLDEST { "is too old" } else { "does not suit the driver" };
                    passed_over = Some(format!(
                        "{} is version {major}.{minor}, which {fault}",
                        path.display()
                    ))
                }
                Err(_) if path.is_file() => {
                    passed_over = Some(format!("{} does not load as NVRTC", path.display()))
                }
                Err(_) => {}
            }
        }
        let variable = find::VARIABLE;
        let cause = passed_over.unwrap_or_else(|| {
            match std::env::var_os(variable).filter(|chosen| !chosen.is_empty()) {
                Some(chosen) => format!("it is not at {variable}={}", chosen.display()),
                None => "it was not found".into(),
            }
        });
        let package = if newest == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        Err(error!(
            DeviceUnavailable,
            "CUDA kernels need NVIDIA's run-time compiler, NVRTC, but {cause}; run `pip install --upgrade {package}`, \
             or set {variable} to the folder that holds libnvrtc"
        ))
    }

    fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC's initialisers are harmless, and the types are those of `nvrtc.h`.
        unsafe {
            let library = Library::new(path.as_os_str())?;
            let (mut major, mut minor) = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &raw mut major,
                &raw mut minor,
            );
            let version = (major as u32, minor as u32);
            let builtins = find::builtins_beside(path, version)
                .map(|path| Library::new(path.as_os_str()))
                .transpose()?;
            Ok(Self {
                version,
                path: path.into(),
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: (library, builtins),
            })
        }
    }

    /// The CUBIN and the compiler's log.
    pub(super) fn compile(&self, unit: &Unit<'_>, options: &[String]) -> Result<(Vec<u8>, String)> {
        let main = CStrings::new([unit.source, &format!("{}.cu", unit.name)])?;
        let names = CStrings::new(unit.headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(unit.headers.iter().map(|header| header.1))?;
        let flags = CStrings::new(options.iter().map(String::as_str))?;
        let mut program = null_mut();
        // SAFETY: every string ends in a zero and outlives the program, and each count is its array's length.
        let (status, log, cubin) = unsafe {
            let count = names.pointers.len() as c_int;
            let created = (self.create)(
                &raw mut program,
                main.pointers[0],
                main.pointers[1],
                count,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            ensure!(
                created == 0,
                Compile,
                "NVRTC could not start on {} (error {created})",
                unit.name
            );
            let status =
                (self.compile)(program, flags.pointers.len() as c_int, flags.pointers.as_ptr());
            let outputs = (status, read(program, self.log), read(program, self.cubin));
            (self.destroy)(&raw mut program);
            outputs
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        let (major, minor) = self.version;
        ensure!(
            status != INVALID_OPTION,
            Compile,
            "NVRTC {major}.{minor} cannot compile for {}; install a version that knows it ({log})",
            unit.target.name()
        );
        ensure!(
            status == 0 && !cubin.is_empty(),
            Compile,
            "NVRTC {major}.{minor} could not compile {}:\n{log}",
            unit.name
        );
        Ok((cubin, log))
    }
}

/// One of a program's outputs; empty if it has none.
///
/// # Safety
/// `program` must be alive, and the two functions a matching pair.
unsafe fn read(program: Program, (size, read): (Size, Read)) -> Vec<u8> {
    let mut length = 0;
    // SAFETY: the buffer is as long as NVRTC says the output is.
    unsafe {
        size(program, &raw mut length);
        let mut bytes = vec![0_u8; length];
        if length > 0 && read(program, bytes.as_mut_ptr().cast()) == 0 { bytes } else { Vec::new() }
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned: Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let owned =
            owned.map_err(|_| error!(InvalidInput, "CUDA source holds a zero byte; remove it"))?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }
}
