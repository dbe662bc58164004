//! No code: see Cargo.toml.
//!
//! The command and the extension are built by two calls of cargo. Where those differ on one feature
//! of `syn`, nearly every dependency is compiled twice, which adds minutes to each install.
//! `cargo tree -p NAME -f '{p} {f}'` shows what each gets.
