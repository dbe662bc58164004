//! Pieces are 2 KiB here, so most files are read in several.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Examples, Manifests, Recipe};
use crate::profile::Dim;

fn read(bytes: &[u8], lengths: &[&str]) -> Result<Examples, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let dims: Vec<_> = lengths.iter().map(|text| Dim::new(&text[..1], 1000)).collect();
    let lengths: Vec<_> = lengths.iter().map(ToString::to_string).collect();
    let manifests = Manifests::open(&[file.path().into()]).map_err(|error| error.to_string())?;
    let recipe = Recipe::new(&dims, &lengths, manifests.columns(), None);
    let recipe = recipe.map_err(|error| error.to_string())?;
    manifests.read(&recipe, &|_, _| true).map_err(|error| error.to_string())
}

fn lengths(text: &str, lengths: &[&str]) -> Vec<Vec<u32>> {
    read(text.as_bytes(), lengths).unwrap().lengths
}

fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(6);
    ProptestConfig { cases: 32, rng_seed, failure_persistence: None, ..Default::default() }
}

fn rows() -> impl Strategy<Value = Vec<(u32, String)>> {
    prop::collection::vec((0..100_000u32, "[a-cé ,;|\t\"\n]{0,20}"), 1..300)
}

fn expected(rows: &[(u32, String)]) -> Vec<Vec<u32>> {
    let chars = rows.iter().map(|(_, text)| text.chars().count() as u32);
    vec![rows.iter().map(|row| row.0).collect(), chars.collect()]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn csv_reads_as_it_was_written(
        rows in rows(),
        separator in prop::sample::select(&b",;"[..]),
        is_crlf: bool,
    ) {
        let ending = if is_crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
        let mut builder = csv::WriterBuilder::new();
        let mut writer = builder.delimiter(separator).terminator(ending).from_writer(Vec::new());
        writer.write_record(["n", "words"]).unwrap();
        let (mut line, mut lines) = (2, Vec::new());
        for (number, text) in &rows {
            writer.write_record([&number.to_string(), text]).unwrap();
            lines.push(line);
            line += 1 + text.matches('\n').count() as u64;
        }
        let examples = read(&writer.into_inner().unwrap(), &["a=n", "b=chars(words)"]).unwrap();
        prop_assert_eq!(examples.lengths, expected(&rows));
        prop_assert_eq!(examples.flagged.iter().map(|named| named.line).collect::<Vec<_>>(), lines);
    }

    #[test]
    fn json_lines_read_as_they_were_written(rows in rows(), is_gzipped: bool) {
        let line = |(n, words): &(u32, String)| format!("{}\n", serde_json::json!({"n": n, "words": words}));
        let mut bytes = rows.iter().map(line).collect::<String>().into_bytes();
        if is_gzipped {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&bytes).unwrap();
            bytes = encoder.finish().unwrap();
        }
        prop_assert_eq!(read(&bytes, &["a=n", "b=chars(words)"]).unwrap().lengths, expected(&rows));
    }

    #[test]
    fn the_first_bad_length_is_told_with_its_line(
        good in 1..600usize,
        bad in prop::sample::select(&["-1", "NaN", "null", "Infinity", "\"\"", "true", "{}"][..]),
    ) {
        let rows = "{\"n\": 1}\n\n".repeat(good) + &format!("{{\"n\": {bad}}}\n").repeat(600);
        let error = read(("{\"n\": 1}\n".repeat(200) + &rows).as_bytes(), &["a=n"]).unwrap_err();
        prop_assert!(error.contains(&format!(":{}: n is ", 201 + 2 * good)), "{error}");
    }

    #[test]
    fn nothing_makes_a_reader_panic(
        start in prop::sample::select(&["", "n,m\n1,", "n\tm\n", "{\"n\":", "PAR1", "{\"tracks\":["][..]),
        rest in "(n|1|-|,|;|\t|\"|\n|\r|\\{|\\}|\\[|\\]|:|é|\"cut\":|PAR1){0,40}",
    ) {
        read(format!("{start}{rest}").as_bytes(), &["a=n"]).ok();
    }

    #[test]
    fn no_formula_makes_it_panic(formula in "(n|b|1|0|\\.|\\*|/|\\+|\\(|\\)|chars| |é|1e99){0,8}") {
        read(b"n\n3\n", &[&format!("a={formula}"), "b=n"]).ok();
    }
}

#[test]
fn a_formula_scales_rounds_up_and_adds() {
    let formulas = ["a=100 * duration", "b=ids+2", "c=a/8+b"];
    assert_eq!(lengths(r#"{"duration": 1.001, "ids": [7, 7, 7]}"#, &formulas), [[101], [5], [18]]);
}

#[test]
fn a_nested_column_is_found_by_its_path_or_its_last_name() {
    let row = r#"{"custom": {"frames": 9}, "messages": [{"content": "ab"}, {"content": "c"}], "wer": NaN}"#;
    assert_eq!(lengths(row, &["a=frames", "b=chars(messages.content)"]), [[9], [3]]);
}

#[test]
fn quotes_in_a_file_with_tabs_swallow_no_rows() {
    let text = "path\tsentence\tn\na\t\"Open\t1\nb\tplain\t2\nc\tshut\"\t3\n";
    assert_eq!(lengths(text, &["a=n", "b=chars(sentence)"]), [[1, 2, 3], [5, 5, 5]]);
    assert_eq!(lengths("n\twords\n1\t\"a\tb\nc\"\n", &["a=chars(words)"]), [[5]]);
}

#[test]
fn a_stray_quote_in_csv_is_refused_with_its_line() {
    let error = read(b"n,words\n1,fine\n2,\"open\n3,\"again\" more\n", &["a=n"]).unwrap_err();
    assert!(error.contains(":3: a field starts with a quote"), "{error}");
}

#[test]
fn a_spreadsheet_s_csv_reads_as_a_clean_one() {
    let text = "\u{feff}Lengths;\r\n;\r\n Duration ;id\r\n1,5;a\r\n;\r\n2,125;b\r\n";
    assert_eq!(lengths(text, &["a=duration*1000"]), [[1500, 2125]]);
    assert_eq!(lengths("duration\n1,5\n2,25\n", &["a=duration*100"]), [[150, 225]]);
    assert_eq!(lengths("a.wav|12\nb.wav|34\n", &["a=column2"]), [[12, 34]]);
}

#[test]
fn a_number_that_reads_two_ways_is_refused() {
    let error = read(b"id;n\na;987\nb;1,234\n", &["a=n"]).unwrap_err();
    assert!(error.contains(":3: n is \"1,234\", which may be a decimal or thousands"), "{error}");
}

#[test]
fn rows_that_are_no_examples_are_refused_with_their_line() {
    for (text, why) in [
        ("id,words,n\na,one,1\nTotal,,1\n", ":3: this is a row of totals"),
        ("n\n1\n\"\"\n2\n", ":3: n is missing"),
        ("// exported\n{\"n\": 1}\n", ":1: the line is not a JSON object"),
        (&"[".repeat(100_000), ":1: this is a JSON list"),
    ] {
        let error = read(text.as_bytes(), &["a=n"]).unwrap_err();
        assert!(error.contains(why), "{error}");
    }
}
