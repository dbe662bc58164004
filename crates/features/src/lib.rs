//! No code: see Cargo.toml.
//!
//! The command and the extension are built by two calls of cargo. Where those differ on one feature
//! of `syn` or `libc`, most dependencies are compiled twice, which adds minutes to each install.
//! `cargo tree -p NAME -f '{p} {f}'` shows what each gets.
