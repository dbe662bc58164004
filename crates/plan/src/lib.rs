//! Memory profiles, the packer, manifests and bucket tables.

pub mod profile;
