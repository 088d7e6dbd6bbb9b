//! The header matches the source, and C programs compiled against it do what they should.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Cargo builds the library beside this test.
fn library_dir() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().into()
}

fn compile(source: &str) -> PathBuf {
    let libraries = &library_dir();
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(Path::new(source).file_stem().unwrap());
    let (variable, compiler, standard) =
        if source.ends_with(".cpp") { ("CXX", "c++", "-std=c++17") } else { ("CC", "cc", "-std=c99") };
    let mut cc = Command::new(env::var_os(variable).unwrap_or(compiler.into()));
    cc.current_dir(CRATE).args([standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]);
    cc.args(["-Iinclude", source, "-o"]).arg(&program).arg("-L").arg(libraries).arg("-lvmheap_c");
    assert!(cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(libraries).status().unwrap().success());
    program
}

fn output_of(program: &Path, arguments: &[&str]) -> String {
    output_with(program, arguments, ("STRICT_CUDA_CHECK_LEAKS", "1"))
}

fn output_with(program: &Path, arguments: &[&str], (variable, value): (&str, &str)) -> String {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env(variable, value);
    let output = command.env("LD_LIBRARY_PATH", strict_gpu::library_dir()).output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_header_is_what_the_source_generates() {
    let root = Path::new(CRATE);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let header = root.join("include/vmheap.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(fs::read(header).unwrap() == generated, "run UPDATE_HEADER=1 cargo test -p vmheap-capi");
}

#[test]
fn the_example_joins_two_holes() {
    let example = compile("examples/defragment.c");
    for backend in ["host", "cuda"] {
        let output = output_of(&example, &[backend]);
        assert!(output.starts_with("largest free span: 128 MiB\n"), "{output}");
        assert!(output.contains("allocated 256 MiB, reserved 256 MiB\nout of memory: "), "{output}");
        assert_eq!(output.contains("its neighbour is still here"), backend == "host");
    }
}

#[test]
fn the_operator_moves_caches_to_make_room() {
    let example = compile("examples/operator.cpp");
    for backend in ["host", "cuda"] {
        let output = output_of(&example, &[backend]);
        assert!(output.contains("the operator moved ") && !output.contains(" 0 "), "{output}");
        assert!(output.ends_with("all 192 caches are intact\n"), "{output}");
    }
}

#[test]
fn blocks_move_and_pins_outlive_everything() {
    output_of(&compile("tests/movable.c"), &[]);
}

#[test]
fn the_cpp_classes_own_what_they_need() {
    output_with(&compile("tests/wrappers.cpp"), &[], ("STRICT_CUDA_DEVICES", "2"));
}

#[test]
fn the_library_keeps_its_contract() {
    output_of(&compile("tests/contract.c"), &[]);
}

#[test]
fn frameworks_share_one_heap_on_each_gpu() {
    output_with(&compile("tests/shared_heaps.c"), &[], ("STRICT_CUDA_DEVICES", "2"));
}

#[test]
fn a_heap_can_be_watched() {
    output_of(&compile("tests/watching.c"), &[env!("CARGO_TARGET_TMPDIR")]);
}

#[test]
fn two_processes_share_blocks() {
    output_with(&compile("tests/sharing.c"), &[], ("STRICT_CUDA_DEVICES", "2"));
}

#[test]
fn nothing_that_was_released_has_changed() {
    output_of(&compile("tests/abi.c"), &[]);
}

/// Each program includes the header that lies beside it, which is that release's.
#[test]
fn programs_compiled_against_each_release_still_run() {
    let entries = fs::read_dir(Path::new(CRATE).join("../tests/released")).unwrap();
    let sources = entries.map(|entry| entry.unwrap().path().join("program.c"));
    let sources: Vec<_> = sources.filter(|source| source.exists()).collect();
    assert!(!sources.is_empty());
    for source in sources {
        output_of(&compile(source.to_str().unwrap()), &[env!("CARGO_TARGET_TMPDIR")]);
    }
}

#[test]
fn the_library_exports_only_its_own_names() {
    let mut nm = Command::new("nm");
    let output =
        nm.args(["-D", "--defined-only"]).arg(library_dir().join("libvmheap_c.so")).output().unwrap();
    let symbols = String::from_utf8(output.stdout).unwrap();
    assert!(symbols.contains(" T vmheap_alloc\n"), "{symbols}");
    assert!(symbols.lines().all(|symbol| symbol.contains(" T vmheap_")), "{symbols}");
}
