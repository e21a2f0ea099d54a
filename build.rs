//! Generates the C header into `OUT_DIR`, and sets how the shared library is linked.

use std::env;
use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // Cargo passes these on to the shared libraries that depend on this crate, which are not libyfs.
    #[cfg(feature = "capi")]
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libyfs.so.0");
    // Our threads and exit hooks may outlive a `dlclose`, so the code must stay mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // The tests drive `cc`, and cargo names the target only to build scripts.
    println!("cargo::rustc-env=YFS_TARGET={}", env::var("TARGET")?);
    #[cfg(feature = "capi")]
    generate_header()?;
    Ok(())
}

#[cfg(feature = "capi")]
fn generate_header() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=cbindgen.toml");
    println!("cargo::rerun-if-changed=src/ffi");
    let header = std::path::PathBuf::from(env::var("OUT_DIR")?).join("yfs.h");
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    cbindgen::Builder::new().with_config(config).with_src("src/ffi/mod.rs").generate()?.write_to_file(header);
    Ok(())
}
