//! Compiles the libraries that are preloaded into a job, so that they travel inside the command.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}

fn compile(name: &str, file: &str) {
    println!("cargo::rerun-if-changed=../{name}/src");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args([&format!("../{name}/src/lib.rs"), "--crate-name", name, "--crate-type=cdylib"])
        .args(["--edition=2024", "--target", &variable("TARGET")])
        .args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        .arg(format!("-Clink-arg=-Wl,-soname,{file}"))
        .arg("-o")
        .arg(PathBuf::from(variable("OUT_DIR")).join(file));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("rustc runs").success(), "{name} did not compile");
}

fn main() {
    if variable("CARGO_CFG_TARGET_OS") == "linux" {
        // Whoever opens the driver by this name then gets the null GPU, which is already loaded.
        compile("nullgpu", "libcuda.so.1");
        compile("overflow", "liboverflow.so");
    }
}
