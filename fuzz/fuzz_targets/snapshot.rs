#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};

fuzz_target!(|input: &[u8]| -> Corpus {
    if !input.starts_with(b"\x80") {
        return Corpus::Reject;
    }
    vmheap_fuzz::check(input);
    Corpus::Keep
});
