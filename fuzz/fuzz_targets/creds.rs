//! Creds files, seeds and tokens in any encoding: no error shows a secret, and what is read can be written again.

#![no_main]

use claimward_fuzz::{
    claims::{AccountSeed, Credentials, CurveSeed, Operator, UserKey, text},
    *,
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(decoded) = text::decode(input) else { return };
    let file = with_keys(&decoded);
    match Credentials::read(&file, &file) {
        Ok(read) => {
            let written = Credentials::file(read.user.jwt.token(), &read.seed);
            assert_eq!(Credentials::read(&written, &written).unwrap().user.key, read.user.key);
            assert_fit_to_show(&format!("{read:?}"));
        }
        Err(error) => assert_fit_to_show(&error.to_string()),
    }
    let errors = [
        AccountSeed::read(&file).err(),
        CurveSeed::read(&file).err(),
        Operator::read(&file).err(),
        file.parse::<UserKey>().err(),
    ];
    errors.iter().flatten().for_each(|error| assert_fit_to_show(&error.to_string()));
    assert_fit_to_show(&text::quote(&file));
    assert_fit_to_show(&text::scrub(&file));
});
