//! Compiles the null GPU, so that it can travel inside the command as the agent does.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    if variable("CARGO_CFG_TARGET_OS") != "linux" {
        return;
    }
    println!("cargo::rerun-if-changed=../nullgpu/src");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["../nullgpu/src/lib.rs", "--crate-name=nullgpu", "--crate-type=cdylib"])
        .args(["--edition=2024", "--target", &variable("TARGET")])
        .args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        // Whoever opens the driver by its name then gets this library, which is already loaded.
        .arg("-Clink-arg=-Wl,-soname,libcuda.so.1")
        .arg("-o")
        .arg(PathBuf::from(variable("OUT_DIR")).join("libcuda.so.1"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("rustc runs").success(), "the null GPU did not compile");
}
