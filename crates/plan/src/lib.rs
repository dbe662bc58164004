//! Memory profiles, the packer, manifests and bucket tables.

pub mod manifest;
pub mod pack;
pub mod profile;
pub mod survey;
pub mod table;
