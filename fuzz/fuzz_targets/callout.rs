//! Callout requests, whose `connect_opts` any client chooses: one that is read gets an answer meant for its server.

#![no_main]

use std::sync::LazyLock;

use claimward_fuzz::{
    claims::{AccountSeed, AuthRequest, CurveSeed, Jwt, Presented, SharedKey, UserKey},
    *,
};

static ISSUER: LazyLock<AccountSeed> = LazyLock::new(|| AccountSeed::read(&seed(&ACCOUNT)).unwrap());
static SHARED_KEY: LazyLock<SharedKey> = LazyLock::new(|| {
    let xkey = CurveSeed::read(&nkeys::XKey::new_from_raw([5; 32]).seed().unwrap()).unwrap();
    xkey.shared_key(xkey.public())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert!(SHARED_KEY.open(input).is_none(), "it opened what nobody sealed");
    let Ok(claims) = str::from_utf8(input) else { return };
    let token = signed(&with_keys(claims), &SERVER);
    let request = match AuthRequest::read(&token, ISSUER.public()) {
        Ok(request) => request,
        Err(error) => return assert_fit_to_show(&error.to_string()),
    };
    assert!((1..=30).contains(&request.timeout.as_secs()));
    if let Presented::Nkey { key, nonce, signature } = &request.presented
        && key.parse() == USER.public_key().parse::<UserKey>()
    {
        assert!(!key.parse::<UserKey>().unwrap().has_signed_nonce(nonce, signature), "the user signed nothing");
    }
    let answer = Jwt::verify(&request.answer(Err("denied"), ISSUER.public(), &ISSUER, 1)).unwrap();
    assert_eq!(answer.claims()["aud"], SERVER.public_key());
    assert_eq!(answer.claims()["sub"], request.user.as_str());
});
