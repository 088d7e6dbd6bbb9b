use std::io::{self, Read};

use vmheap_trace::Trace;

use crate::{VERSION_1, VERSION_2, gzip, ops};

fn map_rows(text: &str, change: impl Fn(Vec<&str>) -> String) -> String {
    text.lines().skip(1).map(|line| change(line.split(',').collect()) + "\n").collect()
}

fn saved_forms(clean: &str) -> Vec<(&'static str, Vec<u8>)> {
    let quote = |cells: Vec<&str>| format!("\"{}\"", cells.join("\",\""));
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect();
    let (first, second) = clean.as_bytes().split_at(150);
    let text = [
        ("semicolons", clean.replace(',', ";")),
        ("tabs", clean.replace(',', "\t")),
        ("separator hint", format!("sep=;\n{}", clean.replace(',', ";"))),
        ("byte-order mark", format!("\u{feff}{clean}")),
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("no last line break", clean.trim_end().to_owned()),
        ("capitals", clean.to_uppercase()),
        ("spaces", clean.replace(',', " , ")),
        ("quotes", map_rows(clean, quote)),
        ("blank rows", clean.replace('\n', "\n\n,,,,\n")),
        ("title", format!("\"Bob's 5\"\" run, day 2\n,,\nid\n{clean}")),
        ("quoted comment", format!("{clean}\"# a, b\",,,,\n")),
        ("reversed columns", map_rows(clean, |cells| cells.into_iter().rev().collect::<Vec<_>>().join(","))),
        ("extra columns", map_rows(clean, |cells| format!("7,{},note", cells.join(",")))),
        (
            "error values",
            map_rows(clean, |cells| format!("#N/A,{}", cells.join(","))).replacen("#N/A", "#", 1),
        ),
        (
            "cell of two lines",
            clean.replacen("\nop,", "\nnote,op,", 1).lines().enumerate().map(two_line_note).collect(),
        ),
        ("empty cells dropped", map_rows(clean, |cells| cells.join(",").trim_end_matches(',').to_owned())),
        ("thousands", clean.replace("4194304", "\"4,194,304\"")),
        ("floats", clean.replace("4194304", "4194304.0")),
    ];
    let binary = [
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
        ("Latin-1 title", [b"Gr\xf6\xdfe\n", clean.as_bytes()].concat()),
        ("two gzip members", [gzip(first), gzip(second)].concat()),
    ];
    text.into_iter().map(|(name, text)| (name, text.into_bytes())).chain(binary).collect()
}

fn two_line_note((index, line): (usize, &str)) -> String {
    if index < 2 { format!("{line}\n") } else { format!("\"one\n# two\",{line}\n") }
}

/// Delivers a byte at a time, as a pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}

#[test]
fn a_saved_file_reads_like_the_clean_one() {
    for clean in [VERSION_1, VERSION_2] {
        let expected = ops(&Trace::read(clean.as_bytes()).unwrap());
        for (name, bytes) in saved_forms(clean) {
            for result in [Trace::read(bytes.as_slice()), Trace::read(Trickle(&bytes))] {
                let trace = result.unwrap_or_else(|error| panic!("{name}: {error}"));
                assert_eq!((ops(&trace), trace.warnings()), (expected.clone(), &[][..]), "{name}");
            }
        }
    }
}

#[test]
fn lines_are_counted_as_an_editor_counts_them() {
    for ending in ["\n", "\r\n", "\r"] {
        let text = "title\n\nop,id,bytes,note\nstep,,,\"a\nb\"\n\nfree,1,,\n".replace('\n', ending);
        assert_eq!(Trace::read(Trickle(text.as_bytes())).unwrap_err().line(), Some(7));
    }
}

#[test]
fn what_is_no_trace_says_why() {
    for (input, cause) in [
        (&b""[..], "empty"),
        (b"# nothing\n", "only comments"),
        (b"alloc,1,8,0,\n", "line 1: expected a PyTorch memory snapshot, or CSV with the header"),
        (b"op,id,size\n", "no `bytes` column"),
        (b"op,id,bytes,Bytes\n", "two `bytes` columns"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (b"\x28\xb5\x2f\xfd", "not with gzip"),
        (b"op;id;bytes\nalloc;1;4.096\n", "line 2: `bytes` \"4.096\" is ambiguous"),
    ] {
        let error = Trace::read(input).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
