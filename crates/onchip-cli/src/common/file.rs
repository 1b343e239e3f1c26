//! Reading input files, and writing output files whole or not at all.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Error, Result};

pub fn cannot_read(path: &Path, error: &io::Error) -> Error {
    Error::input(format!("cannot read {}: {error}; check the path", path.display()))
}

/// Whether both lead to one file, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    resolved(a) == resolved(b)
}

/// Fails if `path` could not be written, so that a command can say so before it does long work.
pub fn check_writable(path: &Path) -> Result<()> {
    check_apart_from_messages(path)?;
    match is_stream(path) {
        true => Ok(()),
        false => draft(path).map(drop).map_err(|error| cannot_write(path, &error)),
    }
}

/// A file there would be mixed with the command's own text, or take the place of what the shell opened.
pub fn check_apart_from_messages(path: &Path) -> Result<()> {
    if path.as_os_str() == "-" || gets_messages(path) {
        return Err(Error::input(format!(
            "an output cannot be {}, where the command prints its own text; name another file",
            path.display()
        )));
    }
    Ok(())
}

#[cfg(unix)]
fn gets_messages(path: &Path) -> bool {
    use std::os::fd::AsFd;
    use std::os::unix::fs::{FileTypeExt, MetadataExt};

    // Nothing is lost on a terminal, or in /dev/null.
    let identity = |file: io::Result<fs::Metadata>| {
        file.ok().filter(|x| !x.file_type().is_char_device()).map(|x| (x.dev(), x.ino()))
    };
    let streams = [io::stdout().as_fd(), io::stderr().as_fd()].map(|stream| {
        identity(stream.try_clone_to_owned().and_then(|x| fs::File::from(x).metadata()))
    });
    identity(fs::metadata(path)).is_some_and(|file| streams.contains(&Some(file)))
}

#[cfg(not(unix))]
fn gets_messages(_: &Path) -> bool {
    false
}

/// Replaces the file with `parts`, one after another. After any failure, what was there is still there.
pub fn write_whole(path: &Path, parts: &[&[u8]]) -> Result<()> {
    write_whole_with(path, |writer| parts.iter().try_for_each(|part| writer.write_all(part)))
}

/// As [`write_whole`], with what `contents` writes.
pub fn write_whole_with(
    path: &Path,
    contents: impl Fn(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let fill = |file: &fs::File| {
        let mut writer = BufWriter::new(file);
        contents(&mut writer)?;
        writer.flush()
    };
    let write = || {
        if is_stream(path) {
            return fill(&fs::File::options().write(true).open(path)?);
        }
        let (draft, target) = draft(path)?;
        fill(draft.as_file())?;
        draft.as_file().sync_all()?;
        draft.persist(target).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| cannot_write(path, &error))
}

/// A pipe or a device is written to, never replaced.
fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// An empty file beside the one that `path` leads to, with the permissions that one has or would get.
fn draft(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if target.is_dir() || target.file_name().is_none() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty());
    let create = |path: &Path| fs::File::create_new(path);
    let draft = tempfile::Builder::new()
        .prefix(".onchip-")
        .make_in(folder.unwrap_or(Path::new(".")), create)?;
    if let Ok(old) = fs::metadata(&target) {
        if old.permissions().readonly() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok((draft, target))
}

fn cannot_write(path: &Path, error: &io::Error) -> Error {
    Error::input(format!(
        "cannot write {}: {error}; name a file in a folder that exists, has room and may be written to",
        path.display()
    ))
}
