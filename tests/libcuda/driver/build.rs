//! Makes the cdylib pass for the driver.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The soname is what lets a later `dlopen("libcuda.so.1")` find a copy loaded by path. `nodelete` keeps
    // the state, and the verdict at exit, through a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete,-Bsymbolic");
}
