//! Whole numbers, as we write them and as spreadsheets write them back.

/// Why a cell is not a whole number. It completes a sentence that begins with the cell.
pub(super) type Complaint = &'static str;

const NOT_WHOLE: Complaint = "is not a whole number";
const TOO_LARGE: Complaint = "does not fit in 64 bits";
const LOST_DIGITS: Complaint = "has lost digits to scientific notation: go back to the original file, or \
                                give the column a plain number format before saving";
const AMBIGUOUS: Complaint = "is ambiguous, since its mark may separate thousands or decimals: save the \
                              column without separators";

/// Parses a cell of a file whose cells are separated by `delimiter`.
#[inline]
pub(super) fn parse(cell: &[u8], delimiter: u8) -> Result<u64, Complaint> {
    digits(cell).or_else(|_| formatted(cell, delimiter))
}

#[inline]
fn digits(text: &[u8]) -> Result<u64, Complaint> {
    if text.is_empty() {
        return Err(NOT_WHOLE);
    }
    text.iter().try_fold(0u64, |value, byte| match byte {
        b'0'..=b'9' => {
            value.checked_mul(10).and_then(|v| v.checked_add((byte - b'0').into())).ok_or(TOO_LARGE)
        }
        _ => Err(NOT_WHOLE),
    })
}

#[cold]
fn formatted(cell: &[u8], delimiter: u8) -> Result<u64, Complaint> {
    // What is not UTF-8 comes from a Windows code page, whose no-break space is Latin-1's.
    let text =
        str::from_utf8(cell).map_or_else(|_| cell.iter().map(|&b| char::from(b)).collect(), str::to_owned);
    let text = text.replace(['\u{a0}', '\u{2009}', '\u{202f}'], " ").replace('\u{2019}', "'");
    // `'12` and `="12"` are how spreadsheets are told to keep a number as text.
    let text = text.trim().trim_start_matches(['\'', '=', '+']).trim_matches('"');
    if text.starts_with(['-', '\u{2212}']) {
        return Err("is negative");
    }
    if let Some(hex) = text.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).map_err(|_| NOT_WHOLE);
    }
    match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => scientific(mantissa, exponent),
        None => grouped(text, delimiter),
    }
}

/// Accepted only if every digit is spelled out: `1.2E+9` stands for any of a hundred million sizes.
fn scientific(mantissa: &str, exponent: &str) -> Result<u64, Complaint> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let exponent = digits(exponent.trim_start_matches('+').as_bytes())?;
    digits(whole.as_bytes())?;
    match usize::try_from(exponent).ok().and_then(|exponent| fraction.split_at_checked(exponent)) {
        Some((shifted, rest)) if is_zeros(rest) => digits(format!("{whole}{shifted}").as_bytes()),
        None if fraction.bytes().all(|byte| byte.is_ascii_digit()) => Err(LOST_DIGITS),
        _ => Err(NOT_WHOLE),
    }
}

fn grouped(text: &str, delimiter: u8) -> Result<u64, Complaint> {
    let Some(last) = text.rfind(['.', ',']) else { return ungroup(text) };
    let (whole, mark, tail) = (&text[..last], char::from(text.as_bytes()[last]), &text[last + 1..]);
    if whole.contains(mark) {
        return ungroup(text);
    }
    if tail.len() == 3 && whole.len() <= 3 && !whole.starts_with('0') {
        // Where commas separate cells, the decimal mark is a point.
        let value = ungroup(text)?;
        return if mark == ',' && delimiter == b',' { Ok(value) } else { Err(AMBIGUOUS) };
    }
    if is_zeros(tail) { ungroup(whole) } else { Err(NOT_WHOLE) }
}

/// Digits in threes, or in twos before the last three as in India.
fn ungroup(text: &str) -> Result<u64, Complaint> {
    let Some(mark) = text.chars().find(|c| " ,.'_".contains(*c)) else { return digits(text.as_bytes()) };
    let groups: Vec<&str> = text.split(mark).collect();
    match groups.as_slice() {
        [first, middle @ .., last]
            if (1..=3).contains(&first.len())
                && last.len() == 3
                && [2, 3].iter().any(|&size| middle.iter().all(|group| group.len() == size)) =>
        {
            digits(groups.concat().as_bytes())
        }
        _ => Err(NOT_WHOLE),
    }
}

fn is_zeros(text: &str) -> bool {
    text.bytes().all(|byte| byte == b'0')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_that_keeps_its_digits_is_read() {
        for cell in [
            "1048576",
            "001048576",
            "+1048576",
            "1048576.0",
            "1048576,00",
            "1,048,576",
            "1.048.576",
            "1 048 576",
            "1\u{a0}048\u{a0}576",
            "1\u{202f}048\u{202f}576",
            "1'048'576",
            "1_048_576",
            "10,48,576",
            "1,048,576.00",
            "1.048.576,00",
            "1.048576E+06",
            "1,04857600e6",
            "'1048576",
            "=\"1048576\"",
            "0x100000",
            "1048576.000",
        ] {
            assert_eq!(parse(cell.as_bytes(), b';'), Ok(1 << 20), "{cell}");
        }
        assert_eq!(parse(b"1\xa0048\xa0576", b';'), Ok(1 << 20));
        assert_eq!(parse(b"4,096", b','), Ok(4096));
        assert_eq!(parse(b"18446744073709551615", b','), Ok(u64::MAX));
    }

    #[test]
    fn nothing_is_guessed() {
        for (cell, complaint) in [
            ("1.04858E+06", LOST_DIGITS),
            ("1e9", LOST_DIGITS),
            ("1.000", AMBIGUOUS),
            ("4,096", AMBIGUOUS),
            ("1.5", NOT_WHOLE),
            ("1.25e1", NOT_WHOLE),
            ("1,2,3", NOT_WHOLE),
            ("12 34", NOT_WHOLE),
            ("4GiB", NOT_WHOLE),
            ("one", NOT_WHOLE),
            (".", NOT_WHOLE),
            ("-1", "is negative"),
            ("18446744073709551616", TOO_LARGE),
        ] {
            assert_eq!(parse(cell.as_bytes(), b';'), Err(complaint), "{cell}");
        }
    }
}
