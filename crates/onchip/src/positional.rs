//! Reading and writing at an offset. A file's own position is shared with its clones and with forked
//! processes, so nothing may rely on it.

use std::fs::File;
use std::io;
#[cfg(unix)]
use std::os::unix::fs::FileExt;

#[cfg(unix)]
pub(crate) fn read(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

#[cfg(unix)]
pub(crate) fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

#[cfg(not(unix))]
pub(crate) fn read(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    at(file, offset, |mut file| io::Read::read_exact(&mut file, bytes))
}

#[cfg(not(unix))]
pub(crate) fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    at(file, offset, |mut file| io::Write::write_all(&mut file, bytes))
}

/// With no fork, one lock covers every clone.
#[cfg(not(unix))]
fn at(mut file: &File, offset: u64, work: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    static POSITIONS: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _held = POSITIONS.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    work(file)
}
