//! Where a command's output goes.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::error::Error;

pub(crate) fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// Whether two paths lead to one plain file, by links of either kind.
pub(crate) fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// Refuses a path that would destroy the input or has nowhere to go.
pub(crate) fn check(path: &Path, input: &Path) -> Result<(), Error> {
    let fault = if is_same_file(path, input) {
        "it is the input"
    } else if path.is_dir() {
        "it is a folder"
    } else if !folder_of(path).is_dir() {
        "its folder does not exist"
    } else {
        return Ok(());
    };
    Err(Error::Usage(format!("cannot write {}: {fault}", path.display())))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes to standard output for `-`. A plain file is replaced only once the new one is whole.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let attempt = || {
        if is_standard_stream(path) {
            // A reader that has seen enough, as `head` does, is no failure.
            return fill(&mut io::stdout().lock()).or_else(|error| {
                if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
            });
        }
        let permissions = match fs::symlink_metadata(path) {
            Ok(existing) if !existing.is_file() => return fill(&mut File::create(path)?),
            Ok(existing) => existing.permissions(),
            Err(_) => Permissions::from_mode(0o666),
        };
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder_of(path))?;
        fill(file.as_file_mut())?;
        file.persist(path).map(drop).map_err(|refusal| refusal.error)
    };
    let name = if is_standard_stream(path) { Path::new("the result") } else { path };
    attempt().map_err(|error| Error::Usage(format!("cannot write {}: {error}", name.display())))
}

pub(crate) fn print(text: &str) -> Result<(), Error> {
    write(Path::new("-"), |out| writeln!(out, "{text}"))
}
