use serde_json::Value;
use vmheap_trace::{ReadErrorKind, Trace};

use crate::{gzip, ops};

pub const PROTOCOL_2: &[u8] = include_bytes!("../fixtures/fragmented-protocol-2.pickle");
const PROTOCOL_5: &[u8] = include_bytes!("../fixtures/fragmented-protocol-5.pickle");

/// Pickles JSON with the opcodes that Python itself does not use, which the fixtures cover.
pub fn pickled(value: &Value) -> Vec<u8> {
    fn add(value: &Value, out: &mut Vec<u8>) {
        match value {
            Value::Null => out.push(b'N'),
            Value::Bool(flag) => out.push(0x89 - u8::from(*flag)),
            Value::Number(number) => {
                out.extend([0x8a, 16]);
                out.extend(number.as_i128().unwrap().to_le_bytes());
            }
            Value::String(text) => {
                out.push(b'X');
                out.extend((text.len() as u32).to_le_bytes());
                out.extend(text.bytes());
            }
            Value::Array(items) => {
                out.push(b']');
                for item in items {
                    add(item, out);
                    out.push(b'a');
                }
            }
            Value::Object(pairs) => {
                out.push(b'(');
                for (key, value) in pairs {
                    add(&key.as_str().into(), out);
                    add(value, out);
                }
                out.push(b'd');
            }
        }
    }
    let mut out = vec![0x80, 2];
    add(value, &mut out);
    out.push(b'.');
    out
}

#[test]
fn pythons_protocols_read_alike_gzipped_or_not() {
    let expected = ops(&Trace::read(PROTOCOL_2).unwrap());
    assert_eq!(expected.len(), 41);
    assert_eq!(ops(&Trace::read(PROTOCOL_5).unwrap()), expected);
    assert_eq!(ops(&Trace::read(gzip(PROTOCOL_5).as_slice()).unwrap()), expected);
}

#[test]
fn code_is_refused_and_never_named() {
    let by_name: &[u8] = b"\x80\x02cbuiltins\nprint\n)R.";
    let from_stack: &[u8] = b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R.";
    for pickle in [by_name, from_stack, b"\x80\x02\x82\x01.", b"\x80\x02K\x01Q.", b"\x80\x02}}b."] {
        let error = Trace::read(pickle).unwrap_err();
        assert_eq!(error.kind(), ReadErrorKind::Unsupported);
        assert!(
            error.to_string().contains("nothing was run") && !error.to_string().contains("print"),
            "{error}"
        );
    }
}

#[test]
fn a_cut_pickle_is_refused() {
    for end in (2..PROTOCOL_5.len()).step_by(7) {
        assert_eq!(Trace::read(&PROTOCOL_5[..end]).unwrap_err().kind(), ReadErrorKind::Cut, "{end}");
    }
    let packed = gzip(PROTOCOL_5);
    assert_eq!(Trace::read(&packed[..packed.len() - 1]).unwrap_err().kind(), ReadErrorKind::Cut);
}

#[test]
fn damage_is_named() {
    for (pickle, cause) in [
        (&b"\x80\x06]."[..], "protocol 6"),
        (b"\x80\x02h\x05.", "memo key 5 is used before"),
        (b"\x80\x02]r\xff\xff\xff\xff.", "out of sequence"),
        (b"\x80\x02](e(a.", "lacks its operands"),
        (b"\x80\x02}K\x01a.", "cannot take them"),
        (b"\x80\x02}(K\x01u.", "cannot take them"),
        (b"\x80\x02]].", "unfinished"),
        (b"\x80\x02X\xff\xff\xff\xff", "16 MiB"),
        (b"\x80\x02\xff.", "byte 3 of the pickle: opcode 0xff"),
        (b"\x80\x02K\x01.", "not a PyTorch memory snapshot"),
        (b"\x80\x02]q\x00h\x00a.", "segment 1: it is not a dictionary"),
        (b"(dp0\n.", "protocol 0 or 1"),
    ] {
        let error = Trace::read(pickle).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
