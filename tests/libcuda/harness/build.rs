//! Lays out a folder that holds the test driver under the names that programs look for.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, os};

fn link_empty_library(out: &Path, soname: &str, needs: Option<&Path>) {
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-shared", "-nostdlib", "-o"]).arg(out).arg(format!("-Wl,-soname,{soname},--no-as-needed"));
    let status = cc.args(needs).args(["-x", "c", "/dev/null"]).status().expect("cc is installed");
    assert!(status.success(), "cc could not link {}", out.display());
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let folder = out.join("lib");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir(&folder)?;

    // OUT_DIR is <profile>/build/<package>/out, and Cargo puts a dependency's cdylib in <profile>/deps.
    os::unix::fs::symlink("../../../../deps/libstrict_libcuda.so", folder.join("libcuda.so.1"))?;

    // cudarc asks for `libcuda.so` first, which would find a real driver where one is installed. An empty
    // library of that name that depends on `libcuda.so.1` forwards every symbol to ours.
    let placeholder = out.join("placeholder.so");
    link_empty_library(&placeholder, "libcuda.so.1", None);
    link_empty_library(&folder.join("libcuda.so"), "libcuda.so", Some(&placeholder));
    Ok(())
}
