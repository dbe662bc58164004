//! Memory profiles, the packer, manifests and bucket tables.

pub mod pack;
pub mod profile;
