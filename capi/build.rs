//! Names the library, so that a program finds a copy that is already loaded, whatever its path.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `nodelete`, because the fork handlers cannot be taken back.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvmheap_c.so,-z,nodelete");
}
