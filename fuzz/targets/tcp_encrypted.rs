#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ferrule_link::fuzz::tcp_encrypted(bytes));
