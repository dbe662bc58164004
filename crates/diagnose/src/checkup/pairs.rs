//! Which torch each package was built for, and which release of it suits a torch.
//!
//! The pairs are from each project's README and the requirements of its wheels.

use std::fmt;

use crate::record::Package;

/// A major and a minor version. Within one, torch keeps its binary interface.
pub(crate) type Release = (u32, u32);

/// From here on, torchcodec and torchaudio use only torch's stable interface.
const STABLE: Release = (2, 11);
/// The same for torchvision.
const VISION_STABLE: Release = (2, 14);
/// Each minor version of torchcodec 0 before that, and its torch 2.
const TORCHCODEC: [(u32, u32); 11] =
    [(1, 5), (2, 6), (3, 7), (4, 7), (5, 7), (6, 8), (7, 8), (8, 9), (9, 9), (10, 10), (11, 11)];
/// torchvision 0.N goes with torch 2.(N less this).
const VISION_AHEAD: u32 = 15;

/// The numbers that a version starts with.
fn numbers(version: &str) -> Vec<u32> {
    let end = version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len());
    version[..end].split('.').map_while(|number| number.parse().ok()).collect()
}

pub(crate) fn release(version: &str) -> Option<Release> {
    let numbers = numbers(version);
    Some((*numbers.first()?, numbers.get(1).copied().unwrap_or(0)))
}

/// Not a nightly, a candidate or a vendor's own build, of which the tables say nothing.
pub(super) fn is_released(version: &str) -> bool {
    let public = version.split(['+', 'p']).next().unwrap_or_default();
    public.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// Some releases of torch. Both ends are included.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Torches {
    from: Option<Release>,
    to: Option<Release>,
}

impl Torches {
    fn only(release: Release) -> Self {
        Self { from: Some(release), to: Some(release) }
    }

    fn since(release: Release) -> Self {
        Self { from: Some(release), to: None }
    }

    /// Reads a requirement such as `>=2.4,<2.6`. `None` if it bounds nothing.
    fn required(requirement: &str) -> Option<Self> {
        let mut torches = Self::default();
        for clause in requirement.split(',').map(str::trim) {
            let (operator, version) = clause.split_at(clause.find(|c: char| c.is_ascii_digit())?);
            let (numbers, named) = (numbers(version), release(version)?);
            match (operator.trim(), numbers.as_slice()) {
                ("==" | "===", [_, _, ..]) | ("~=", [_, _, _, ..]) => torches = Self::only(named),
                (">=" | ">" | "~=", _) => torches.from = Some(named),
                ("<", [major, minor @ (1..)] | [major, minor @ (1..), 0]) => {
                    torches.to = Some((*major, minor - 1))
                }
                ("<", [_, _, (1..)]) | ("<=", _) => torches.to = Some(named),
                _ => {}
            }
        }
        (torches != Self::default()).then_some(torches)
    }

    pub fn hold(self, torch: Release) -> bool {
        self.from.is_none_or(|from| from <= torch) && self.to.is_none_or(|to| torch <= to)
    }

    pub fn single(self) -> Option<Release> {
        self.from.filter(|_| self.from == self.to)
    }
}

impl fmt::Display for Torches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.from, self.to) {
            (Some((a, b)), Some(to)) if to == (a, b) => write!(f, "{a}.{b}"),
            (Some((a, b)), Some((c, d))) => write!(f, "{a}.{b} to {c}.{d}"),
            (Some((a, b)), None) => write!(f, "{a}.{b} or later"),
            (None, Some((c, d))) => write!(f, "{c}.{d} or earlier"),
            (None, None) => f.write_str("of any version"),
        }
    }
}

/// `None` where nothing says, as for a release that is newer than the tables.
pub(super) fn built_for(package: &Package, version: &str) -> Option<Torches> {
    let required = package.requires_torch.as_deref().and_then(Torches::required);
    tagged(version).or(required).or_else(|| listed(&package.name, version))
}

/// flash-attn's wheels end in `+cu12torch2.5`, and PyTorch Geometric's in `+pt25cu124`.
fn tagged(version: &str) -> Option<Torches> {
    let (_, tag) = version.split_once('+')?;
    let dotted = || match numbers(tag.split_once("torch")?.1)[..] {
        [major, minor, ..] => Some((major, minor)),
        _ => None,
    };
    let packed = || {
        let (major, minor) = tag.strip_prefix("pt")?.split_at_checked(1)?;
        Some((major.parse().ok()?, *numbers(minor).first()?))
    };
    dotted().or_else(packed).map(Torches::only)
}

fn listed(name: &str, version: &str) -> Option<Torches> {
    Some(match (name, release(version)?) {
        ("torchcodec", (0, 0)) => Torches::only((2, 4)),
        ("torchcodec", (0, 12..=17)) | ("torchaudio", STABLE) => Torches::since(STABLE),
        ("torchcodec", (0, minor)) => {
            Torches::only((2, TORCHCODEC.iter().find(|pair| pair.0 == minor)?.1))
        }
        ("torchvision", (0, minor @ 5..=14)) => Torches::only((1, minor - 1)),
        ("torchvision", (0, minor @ 15..=28)) => Torches::only((2, minor - VISION_AHEAD)),
        ("torchvision", (0, 29)) => Torches::since(VISION_STABLE),
        ("torchaudio", same @ (2, ..=10)) => Torches::only(same),
        _ => return None,
    })
}

/// The version to install beside this torch and its CUDA, as pip takes it after `==`.
pub(super) fn suited(name: &str, torch: &str, cuda: Option<u32>) -> Option<String> {
    let named @ (major, minor) = release(torch)?;
    // Patch releases come out together, and each wheel asks for its own.
    let patch = numbers(torch).get(2).filter(|_| minor > 0).map_or("*".into(), u32::to_string);
    Some(match name {
        // From 0.14, PyPI's torchcodec needs CUDA 13.
        "torchcodec" if named >= STABLE && cuda == Some(13) => "0.17.*".into(),
        "torchcodec" if named >= STABLE => "0.13.*".into(),
        "torchvision" if named >= VISION_STABLE => "0.29.*".into(),
        "torchaudio" if named >= STABLE => "2.11.*".into(),
        _ if major != 2 => return None,
        "torchcodec" if minor == 4 => "0.0.3".into(),
        "torchcodec" => format!("0.{}.*", TORCHCODEC.iter().rfind(|pair| pair.1 == minor)?.0),
        "torchvision" => format!("0.{}.{patch}", minor + VISION_AHEAD),
        "torchaudio" => format!("2.{minor}.{patch}"),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn said(name: &str, version: &str, requires: Option<&str>) -> Option<String> {
        let requires_torch = requires.map(str::to_owned);
        let package = Package { name: name.into(), requires_torch, ..Package::default() };
        built_for(&package, version).map(|torches| torches.to_string())
    }

    #[test]
    fn a_package_says_its_torch_by_tag_requirement_or_table() {
        for (name, version, requires, torch) in [
            ("flash_attn", "2.7.1.post4+cu12torch2.5cxx11abiFALSE", None, "2.5"),
            ("torch_scatter", "2.1.2+pt210cu128", None, "2.10"),
            ("xformers", "0.0.29", Some("==2.5.1"), "2.5"),
            ("vllm", "1", Some(">=2.4, <2.7.0"), "2.4 to 2.6"),
            ("vllm", "1", Some("~=2.4"), "2.4 or later"),
            ("torchvision", "0.24.0", Some("==2.10.0"), "2.10"),
            ("torchvision", "0.20.1+cu124", None, "2.5"),
            ("torchcodec", "0.5", None, "2.7"),
            ("torchcodec", "0.17.0+cu130", None, "2.11 or later"),
        ] {
            assert_eq!(said(name, version, requires).as_deref(), Some(torch), "{name} {version}");
        }
    }

    #[test]
    fn nothing_is_claimed_of_a_release_newer_than_the_tables() {
        for (name, version) in [("torchcodec", "1.0"), ("torchvision", "0.30"), ("torchaudio", "3")]
        {
            assert_eq!(said(name, version, Some("<3")), None);
        }
    }

    #[test]
    fn the_release_that_is_recommended_is_one_that_the_tables_accept() {
        for name in ["torchcodec", "torchvision", "torchaudio"] {
            for minor in 4..30 {
                let version = suited(name, &format!("2.{minor}.1+cu126"), Some(12)).unwrap();
                assert!(listed(name, &version).unwrap().hold((2, minor)), "{name} {version}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_version_or_requirement_is_too_odd(
            version in r"([0-9.+é]|pt|torch|4294967295){0,9}",
            requires in r"[0-9.,<>=~*é ]{0,14}",
        ) {
            said("torchvision", &version, Some(&requires));
            suited("torchvision", &version, None);
        }
    }
}
