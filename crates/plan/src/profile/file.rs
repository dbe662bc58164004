//! A profile as JSON.

use std::fs;
use std::path::Path;

use super::{Profile, ProfileError};

impl Profile {
    pub fn from_json(text: &str) -> Result<Self, ProfileError> {
        let read = serde_json::from_str::<Self>(text);
        read.map_err(|error| ProfileError::Invalid(format!("not a profile: {error}")))?.checked()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a profile is plain data")
    }

    pub fn load(path: &Path) -> Result<Self, ProfileError> {
        Self::from_json(
            &fs::read_to_string(path)
                .map_err(|source| ProfileError::Read { path: path.into(), source })?,
        )
    }

    pub fn save(&self, path: &Path) -> Result<(), ProfileError> {
        fs::write(path, self.to_json())
            .map_err(|source| ProfileError::Write { path: path.into(), source })
    }
}
