//! GPUs by name or by size, with the memory that CUDA gives a job on each.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Bytes;

const LARGEST: Bytes = Bytes::mib(4 << 20);
const SUGGESTIONS: usize = 3;
/// Words that may be left out of a name: at its start, in this order, and anywhere.
const BRANDS: [&str; 5] = ["nvidia", "geforce", "tesla", "rtx", "gtx"];
const FILLER: [&str; 7] =
    ["blackwell", "workstation", "edition", "generation", "gpu", "hbm3e", "hbm3"];

/// A GPU as CUDA describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// As `torch.cuda.get_device_name` gives it.
    pub name: String,
    /// A short name, which parses back to this card.
    pub label: String,
    /// The total that CUDA reports, which is less than nvidia-smi's.
    pub usable_bytes: Bytes,
    pub capability: (u32, u32),
    pub multiprocessors: u32,
}

/// Why some text gives no card.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CardError {
    /// Neither a known name nor a size.
    #[error(
        "no card is called {name:?}. The nearest are {}. A size works too, such as 24GiB",
        nearest.join(", ")
    )]
    Unknown { name: String, nearest: Vec<String> },
    /// A number that names no card, and lacks the unit that would make it a size.
    #[error("no card is called {number}. For a size, add its unit: {number}{unit}")]
    NoUnit { number: String, unit: &'static str },
    /// A size of zero, or one beyond any card.
    #[error("a card cannot have {0}: give a size above zero and up to {LARGEST}")]
    ImpossibleSize(Bytes),
}

impl Card {
    /// Every card known by name, family by family.
    pub fn all() -> impl Iterator<Item = Card> {
        TABLE.iter().map(Row::card)
    }

    /// An A100 in all but memory, since every torch has kernels for that.
    fn of_size(size: Bytes) -> Result<Self, CardError> {
        if size == Bytes(0) || size > LARGEST {
            return Err(CardError::ImpossibleSize(size));
        }
        let label = [size.to_string(), format!("{} MiB", size.0 >> 20)]
            .into_iter()
            .find(|rounded| rounded.parse() == Ok(size))
            .unwrap_or_else(|| format!("{} bytes", size.0));
        let name = format!("Generic {size} GPU");
        Ok(Self { name, label, usable_bytes: size, capability: (8, 0), multiprocessors: 108 })
    }
}

impl FromStr for Card {
    type Err = CardError;

    fn from_str(text: &str) -> Result<Self, CardError> {
        let (text, wanted) = (text.trim(), key(text));
        if let Some(row) = TABLE.iter().find(|row| row.keys().contains(&wanted)) {
            return Ok(row.card());
        }
        if let Some(unit) = missing_unit(text) {
            return Err(CardError::NoUnit { number: text.into(), unit });
        }
        match text.parse() {
            Ok(size) if text.ends_with(char::is_alphabetic) => Self::of_size(size),
            _ => Err(CardError::Unknown { name: text.into(), nearest: nearest(&wanted) }),
        }
    }
}

/// What is left of a name without its case, separators and optional words.
fn key(name: &str) -> String {
    let mut key = name.to_lowercase();
    key.retain(|c| !c.is_whitespace() && !"-_()".contains(c));
    let model = BRANDS.iter().fold(&*key, |rest, brand| rest.strip_prefix(brand).unwrap_or(rest));
    FILLER.iter().fold(model.into(), |rest: String, word| rest.replace(word, ""))
}

/// The unit that a bare number was probably meant in. Four digits are more likely a model.
fn missing_unit(text: &str) -> Option<&'static str> {
    match text.parse::<f64>().ok()? {
        0.0..1e3 => Some("GiB"),
        1e4..1e6 => Some("MiB"),
        1e6..f64::INFINITY => Some("B"),
        _ => None,
    }
}

fn nearest(wanted: &str) -> Vec<String> {
    let likeness = |row: &Row| {
        row.keys().iter().map(|key| strsim::jaro_winkler(wanted, key)).fold(0.0, f64::max)
    };
    let mut ranked: Vec<_> = TABLE.iter().map(|row| (likeness(row), row)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked.iter().take(SUGGESTIONS).map(|(_, row)| row.card().label).collect()
}

/// Whether a torch that was built for these, such as `sm_80` and `compute_90`, runs on a card.
pub(crate) fn has_kernels(architectures: &[String], capability: (u32, u32)) -> bool {
    let runs = |architecture: &String| {
        let (kind, number) = architecture.split_once('_')?;
        let number: u32 = number.trim_end_matches(char::is_alphabetic).parse().ok()?;
        let built = (number / 10, number % 10);
        Some(built <= capability && (kind == "compute" || built.0 == capability.0))
    };
    architectures.iter().any(|each| runs(each) == Some(true))
}

/// Device name, model, form, GB as sold, usable MiB, compute capability and multiprocessors.
struct Row(&'static str, &'static str, &'static str, u32, u64, (u32, u32), u32);

impl Row {
    fn card(&self) -> Card {
        let &Row(name, model, form, sold, usable, capability, multiprocessors) = self;
        let label = if form.is_empty() || form.starts_with("SXM") {
            format!("{model} {sold}GB")
        } else {
            format!("{model} {form} {sold}GB")
        };
        let usable_bytes = Bytes::mib(usable);
        Card { name: name.into(), label, usable_bytes, capability, multiprocessors }
    }

    /// Every way to name this card. Names match whole, so that an A10 is never an A100.
    fn keys(&self) -> Vec<String> {
        let &Row(name, model, form, sold, ..) = self;
        let (model, form) = (key(model), key(form));
        let sizes = ["", "g", "gb", "gib"].map(|unit| format!("{sold}{unit}"));
        let mut keys = vec![key(name)];
        for form in ["", &form, form.trim_end_matches(char::is_numeric)] {
            for size in sizes.iter().map(String::as_str).chain([""]) {
                keys.extend([format!("{model}{form}{size}"), format!("{model}{size}{form}")]);
            }
        }
        keys
    }
}

/// Where a name fits several rows, the first is taken.
///
/// Usable memory is from public out-of-memory messages and device listings on Linux, the lowest
/// where drivers differ, with ECC as shipped. A message that names no card counts for the card
/// that its total points to. A row marked "derived" had no recent figure of its own, and is
/// estimated from cards of like memory and generation.
#[rustfmt::skip]
const TABLE: &[Row] = &[
    Row("NVIDIA GeForce GTX 1060 6GB", "GTX 1060", "", 6, 6_063, (6, 1), 10),
    Row("NVIDIA GeForce GTX 1070", "GTX 1070", "", 8, 8_098, (6, 1), 15), // derived
    Row("NVIDIA GeForce GTX 1070 Ti", "GTX 1070 Ti", "", 8, 8_098, (6, 1), 19), // derived
    Row("NVIDIA GeForce GTX 1080", "GTX 1080", "", 8, 8_098, (6, 1), 20),
    Row("NVIDIA GeForce GTX 1080 Ti", "GTX 1080 Ti", "", 11, 11_130, (6, 1), 28),
    Row("NVIDIA GeForce GTX 1650", "GTX 1650", "", 4, 3_717, (7, 5), 14), // derived
    Row("NVIDIA GeForce GTX 1650 SUPER", "GTX 1650 Super", "", 4, 3_717, (7, 5), 20), // derived
    Row("NVIDIA GeForce GTX 1660", "GTX 1660", "", 6, 5_734, (7, 5), 22), // derived
    Row("NVIDIA GeForce GTX 1660 SUPER", "GTX 1660 Super", "", 6, 5_734, (7, 5), 22), // derived
    Row("NVIDIA GeForce GTX 1660 Ti", "GTX 1660 Ti", "", 6, 5_747, (7, 5), 24),
    Row("NVIDIA GeForce RTX 2060", "RTX 2060", "", 6, 5_734, (7, 5), 30), // derived
    Row("NVIDIA GeForce RTX 2060", "RTX 2060", "", 12, 11_833, (7, 5), 34),
    Row("NVIDIA GeForce RTX 2060 SUPER", "RTX 2060 Super", "", 8, 7_782, (7, 5), 34), // derived
    Row("NVIDIA GeForce RTX 2070", "RTX 2070", "", 8, 7_782, (7, 5), 36), // derived
    Row("NVIDIA GeForce RTX 2070 SUPER", "RTX 2070 Super", "", 8, 7_782, (7, 5), 40), // derived
    Row("NVIDIA GeForce RTX 2080", "RTX 2080", "", 8, 7_782, (7, 5), 46), // derived
    Row("NVIDIA GeForce RTX 2080 SUPER", "RTX 2080 Super", "", 8, 7_782, (7, 5), 48), // derived
    Row("NVIDIA GeForce RTX 2080 Ti", "RTX 2080 Ti", "", 11, 10_823, (7, 5), 68),
    Row("NVIDIA GeForce RTX 3050", "RTX 3050", "", 8, 7_843, (8, 6), 20), // derived
    Row("NVIDIA GeForce RTX 3050", "RTX 3050", "", 6, 5_806, (8, 6), 18), // derived
    Row("NVIDIA GeForce RTX 3050 Laptop GPU", "RTX 3050 Laptop", "", 4, 3_768, (8, 6), 16),
    Row("NVIDIA GeForce RTX 3060", "RTX 3060", "", 12, 11_909, (8, 6), 28),
    Row("NVIDIA GeForce RTX 3060", "RTX 3060", "", 8, 7_843, (8, 6), 28), // derived
    Row("NVIDIA GeForce RTX 3060 Laptop GPU", "RTX 3060 Laptop", "", 6, 5_806, (8, 6), 30), // derived
    Row("NVIDIA GeForce RTX 3060 Ti", "RTX 3060 Ti", "", 8, 7_843, (8, 6), 38), // derived
    Row("NVIDIA GeForce RTX 3070", "RTX 3070", "", 8, 7_843, (8, 6), 46), // derived
    Row("NVIDIA GeForce RTX 3070 Ti", "RTX 3070 Ti", "", 8, 7_843, (8, 6), 48), // derived
    Row("NVIDIA GeForce RTX 3080", "RTX 3080", "", 10, 9_850, (8, 6), 68),
    Row("NVIDIA GeForce RTX 3080", "RTX 3080", "", 12, 11_909, (8, 6), 70), // derived
    Row("NVIDIA GeForce RTX 3080 Ti", "RTX 3080 Ti", "", 12, 11_909, (8, 6), 80), // derived
    Row("NVIDIA GeForce RTX 3090", "RTX 3090", "", 24, 24_123, (8, 6), 82),
    Row("NVIDIA GeForce RTX 3090 Ti", "RTX 3090 Ti", "", 24, 24_142, (8, 6), 84),
    Row("NVIDIA GeForce RTX 4060", "RTX 4060", "", 8, 7_806, (8, 9), 24), // derived
    Row("NVIDIA GeForce RTX 4060 Laptop GPU", "RTX 4060 Laptop", "", 8, 7_806, (8, 9), 24),
    Row("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti", "", 8, 7_806, (8, 9), 34),
    Row("NVIDIA GeForce RTX 4060 Ti", "RTX 4060 Ti", "", 16, 15_943, (8, 9), 34), // derived
    Row("NVIDIA GeForce RTX 4070", "RTX 4070", "", 12, 11_873, (8, 9), 46),
    Row("NVIDIA GeForce RTX 4070 Laptop GPU", "RTX 4070 Laptop", "", 8, 7_806, (8, 9), 36), // derived
    Row("NVIDIA GeForce RTX 4070 SUPER", "RTX 4070 Super", "", 12, 11_837, (8, 9), 56), // derived
    Row("NVIDIA GeForce RTX 4070 Ti", "RTX 4070 Ti", "", 12, 11_837, (8, 9), 60), // derived
    Row("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super", "", 16, 15_933, (8, 9), 66), // derived
    Row("NVIDIA GeForce RTX 4080", "RTX 4080", "", 16, 15_943, (8, 9), 76),
    Row("NVIDIA GeForce RTX 4080 SUPER", "RTX 4080 Super", "", 16, 15_933, (8, 9), 80), // derived
    Row("NVIDIA GeForce RTX 4090", "RTX 4090", "", 24, 24_084, (8, 9), 128),
    Row("NVIDIA GeForce RTX 4090 D", "RTX 4090 D", "", 24, 24_084, (8, 9), 114), // derived
    Row("NVIDIA GeForce RTX 5050", "RTX 5050", "", 8, 7_710, (12, 0), 20), // derived
    Row("NVIDIA GeForce RTX 5060", "RTX 5060", "", 8, 7_710, (12, 0), 30), // derived
    Row("NVIDIA GeForce RTX 5060 Ti", "RTX 5060 Ti", "", 8, 7_710, (12, 0), 36), // derived
    Row("NVIDIA GeForce RTX 5060 Ti", "RTX 5060 Ti", "", 16, 15_838, (12, 0), 36),
    Row("NVIDIA GeForce RTX 5070", "RTX 5070", "", 12, 11_765, (12, 0), 48), // derived
    Row("NVIDIA GeForce RTX 5070 Ti", "RTX 5070 Ti", "", 16, 15_842, (12, 0), 70),
    Row("NVIDIA GeForce RTX 5080", "RTX 5080", "", 16, 15_838, (12, 0), 84), // derived
    Row("NVIDIA GeForce RTX 5090", "RTX 5090", "", 32, 32_112, (12, 0), 170),
    Row("NVIDIA TITAN X (Pascal)", "Titan X Pascal", "", 12, 12_193, (6, 1), 28),
    Row("NVIDIA TITAN Xp", "Titan Xp", "", 12, 12_193, (6, 1), 30), // derived
    Row("NVIDIA TITAN V", "Titan V", "", 12, 12_034, (7, 0), 80), // derived
    Row("NVIDIA TITAN RTX", "Titan RTX", "", 24, 24_023, (7, 5), 72), // derived
    Row("Quadro RTX 6000", "Quadro RTX 6000", "", 24, 24_023, (7, 5), 72), // derived
    Row("Quadro RTX 8000", "Quadro RTX 8000", "", 48, 48_404, (7, 5), 72), // derived
    Row("NVIDIA RTX A4000", "RTX A4000", "", 16, 15_974, (8, 6), 48),
    Row("NVIDIA RTX A4500", "RTX A4500", "", 20, 20_039, (8, 6), 56), // derived
    Row("NVIDIA RTX A5000", "RTX A5000", "", 24, 24_123, (8, 6), 64), // derived
    Row("NVIDIA RTX A6000", "RTX A6000", "", 48, 48_537, (8, 6), 84),
    Row("NVIDIA RTX 4000 Ada Generation", "RTX 4000 Ada", "", 20, 20_029, (8, 9), 48), // derived
    Row("NVIDIA RTX 5000 Ada Generation", "RTX 5000 Ada", "", 32, 32_220, (8, 9), 100), // derived
    Row("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", "", 48, 48_506, (8, 9), 142),
    Row("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000", "", 96, 97_249, (12, 0), 188),
    Row("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000", "Max-Q", 96, 97_249, (12, 0), 188), // derived
    Row("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", "Server", 96, 97_249, (12, 0), 188), // derived
    Row("Tesla P40", "P40", "", 24, 22_905, (6, 1), 30),
    Row("Tesla P100-PCIE-16GB", "P100", "PCIe", 16, 16_269, (6, 0), 56),
    Row("Tesla V100-SXM2-16GB", "V100", "SXM2", 16, 16_130, (7, 0), 80),
    Row("Tesla V100-SXM2-32GB", "V100", "SXM2", 32, 32_491, (7, 0), 80),
    Row("Tesla V100-PCIE-16GB", "V100", "PCIe", 16, 16_130, (7, 0), 80), // derived
    Row("Tesla V100-PCIE-32GB", "V100", "PCIe", 32, 32_491, (7, 0), 80),
    Row("Tesla T4", "T4", "", 16, 14_912, (7, 5), 40),
    Row("NVIDIA A10", "A10", "", 24, 22_513, (8, 6), 72),
    Row("NVIDIA A10G", "A10G", "", 24, 22_507, (8, 6), 80),
    Row("NVIDIA A30", "A30", "", 24, 24_062, (8, 0), 56), // derived
    Row("NVIDIA A40", "A40", "", 48, 45_404, (8, 6), 84),
    Row("NVIDIA A100-SXM4-40GB", "A100", "SXM4", 40, 40_326, (8, 0), 108),
    Row("NVIDIA A100-SXM4-80GB", "A100", "SXM4", 80, 81_038, (8, 0), 108),
    Row("NVIDIA A100-PCIE-40GB", "A100", "PCIe", 40, 40_326, (8, 0), 108),
    Row("NVIDIA A100 80GB PCIe", "A100", "PCIe", 80, 81_038, (8, 0), 108),
    Row("NVIDIA A800-SXM4-80GB", "A800", "SXM4", 80, 81_038, (8, 0), 108), // derived
    Row("NVIDIA A800 80GB PCIe", "A800", "PCIe", 80, 81_051, (8, 0), 108),
    Row("NVIDIA L4", "L4", "", 24, 22_487, (8, 9), 58),
    Row("NVIDIA L40", "L40", "", 48, 45_373, (8, 9), 142), // derived
    Row("NVIDIA L40S", "L40S", "", 48, 45_455, (8, 9), 142),
    Row("NVIDIA H20", "H20", "", 96, 97_285, (9, 0), 78),
    Row("NVIDIA H100 80GB HBM3", "H100", "SXM5", 80, 80_998, (9, 0), 132),
    Row("NVIDIA H100 PCIe", "H100", "PCIe", 80, 80_998, (9, 0), 114), // derived
    Row("NVIDIA H100 NVL", "H100", "NVL", 94, 95_232, (9, 0), 132),
    Row("NVIDIA H800", "H800", "SXM5", 80, 80_998, (9, 0), 132), // derived
    Row("NVIDIA H200", "H200", "SXM5", 141, 143_072, (9, 0), 132),
    Row("NVIDIA H200 NVL", "H200", "NVL", 141, 143_072, (9, 0), 132), // derived
    Row("NVIDIA GH200 480GB", "GH200", "", 96, 96_768, (9, 0), 132),
    Row("NVIDIA B200", "B200", "SXM6", 180, 182_630, (10, 0), 148),
    Row("NVIDIA B300 SXM6 AC", "B300", "SXM6", 288, 274_114, (10, 3), 148),
];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{Bytes, Card, CardError, LARGEST, Row, TABLE};

    fn refusal(text: &str) -> String {
        text.parse::<Card>().unwrap_err().to_string()
    }

    #[test]
    fn cards_are_found_as_people_write_them() {
        for (text, label) in [
            ("3060", "RTX 3060 12GB"),
            ("rtx3060", "RTX 3060 12GB"),
            ("RTX_3060_8G", "RTX 3060 8GB"),
            ("3060 ti", "RTX 3060 Ti 8GB"),
            ("NVIDIA GeForce RTX 3060 Laptop GPU", "RTX 3060 Laptop 6GB"),
            ("1080ti", "GTX 1080 Ti 11GB"),
            ("4070 ti super", "RTX 4070 Ti Super 16GB"),
            ("a10", "A10 24GB"),
            ("a10g", "A10G 24GB"),
            ("A100", "A100 40GB"),
            ("a100-80gb", "A100 80GB"),
            ("A100 80G", "A100 80GB"),
            ("a100 sxm 40gb", "A100 40GB"),
            ("a100 pcie 80", "A100 PCIe 80GB"),
            ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
            ("tesla v100", "V100 16GB"),
            ("h100", "H100 80GB"),
            ("H100 NVL", "H100 NVL 94GB"),
            ("a6000", "RTX A6000 48GB"),
            ("rtx pro 6000", "RTX PRO 6000 96GB"),
            ("RTX PRO 6000 Blackwell", "RTX PRO 6000 96GB"),
        ] {
            assert_eq!(text.parse::<Card>().map(|card| card.label).as_deref(), Ok(label), "{text}");
        }
    }

    #[test]
    fn every_label_and_device_name_parses_back() {
        for card in Card::all() {
            assert_eq!(card.name.parse::<Card>().unwrap().name, card.name);
            assert_eq!(card.label.parse(), Ok(card));
        }
    }

    #[test]
    fn every_card_has_a_little_less_than_it_is_sold_with() {
        for &Row(name, _, _, sold, usable, ..) in TABLE {
            assert!((0.9..1.0).contains(&(usable as f64 / f64::from(sold << 10))), "{name}");
        }
    }

    #[test]
    fn a_size_gives_a_card_of_exactly_that_size() {
        for (text, mib) in [("24GiB", 24 << 10), ("11GB", 11 << 10), ("512MiB", 512)] {
            let card: Card = text.parse().unwrap();
            assert_eq!(card.usable_bytes, Bytes::mib(mib));
            assert_eq!((card.capability, card.multiprocessors), ((8, 0), 108));
        }
        for text in ["0GiB", "4097GiB"] {
            assert!(matches!(text.parse::<Card>(), Err(CardError::ImpossibleSize(_))));
        }
    }

    #[test]
    fn a_wrong_name_gets_the_nearest_cards_and_a_bare_number_gets_a_unit() {
        for (text, advice) in [
            ("RTX 4095", "RTX 4090 24GB"),
            ("4095", "RTX 4090 24GB"),
            ("3060 24GB", "RTX 3060 12GB"),
            ("", "A size works too"),
            ("-8GiB", "A size works too"),
            ("24", "24GiB"),
            ("10.80", "10.80GiB"),
            ("8589934592", "8589934592B"),
        ] {
            assert!(refusal(text).contains(advice), "{}", refusal(text));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn case_and_separators_change_nothing(row in 0..TABLE.len(), gap in "[ _-]{0,2}") {
            let card = TABLE[row].card();
            prop_assert_eq!(card.label.to_lowercase().replace(' ', &gap).parse(), Ok(card));
        }

        #[test]
        fn any_size_keeps_its_bytes_and_its_label_parses_back(bytes in 1..=LARGEST.0, shift in 0..40u32) {
            let bytes = (bytes >> shift << shift).max(1);
            let card: Card = format!("{bytes}B").parse().unwrap();
            prop_assert_eq!(card.usable_bytes, Bytes(bytes));
            prop_assert_eq!(card.label.parse(), Ok(card));
        }

        #[test]
        fn any_text_gives_a_usable_card_or_an_error(text in "[0-9.,-]{0,5} ?([gmtb]|\\PC){0,3}") {
            if let Ok(card) = text.parse::<Card>() {
                prop_assert!(Bytes(0) < card.usable_bytes && card.usable_bytes <= LARGEST);
            }
        }
    }
}
