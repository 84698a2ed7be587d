//! An account JWT that is accepted can be stored, read back, patched and, unless of version 1, locked out.
//!
//! The input's lines are the claims, a merge patch, and the claims of an activation that `@T` stands for.

#![no_main]

use std::sync::LazyLock;

use claimward_fuzz::{
    claims::{AccountClaims, FOREVER, Jwt, Operator, OperatorSeed, Release, Target},
    model::{Account, ClaimsEdit, Failure, Push, PushOptions, Signing, SizeLimit},
    *,
};

const NOW: i64 = 1_000_000;

static SEED: LazyLock<OperatorSeed> = LazyLock::new(|| OperatorSeed::read(&seed(&OPERATOR)).unwrap());
static TRUST: LazyLock<Operator> = LazyLock::new(|| {
    let claims = with_keys(r#"{"iss":"@O","sub":"@O","nats":{"type":"operator","version":2}}"#);
    Operator::read(&signed(&claims, &OPERATOR)).unwrap()
});

libfuzzer_sys::fuzz_target!(|input: &str| {
    let input = with_keys(input);
    if let Err(error) = Jwt::verify(&input) {
        assert_fit_to_show(&error.to_string());
    }
    if let Err(failure) = push_and_edit(&input) {
        assert_fit_to_show(&failure.detail);
    }
});

fn push_and_edit(input: &str) -> Result<(), Failure> {
    let mut lines = input.lines();
    let (claims, patch) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let activation = lines.next().map(|claims| signed(claims, &ACCOUNT)).unwrap_or_default();
    let push = Push::read(&signed(&claims.replace("@T", &activation), &OPERATOR))?;
    push.claims.service_imports_overlap();
    let mut warnings = push.claims.dead_imports(|_| Ok::<_, Failure>(Some(push.claims.clone())), |_| false, NOW)?;
    for release in [Release::V2_10, Release::V2_15_1] {
        warnings.extend(push.claims.dropped_mappings(None, release));
        warnings.extend(push.claims.ignored_settings(release));
    }
    warnings.iter().for_each(|warning| assert_fit_to_show(warning));
    let signing = Signing {
        operator: &TRUST,
        seed: Some(SEED.clone()),
        retired: Vec::new(),
        trusted_by_servers: None,
        max_bytes: 1024 * 1024,
        now: NOW,
    };
    let mut account = push.apply(Account::new(push.key, "main", false, push.source()), PushOptions::default(), NOW)?;
    account.render(&signing, SizeLimit::KeepReserve)?;

    if let Ok(patch) = serde_json::from_str(patch) {
        account.edit_claims(&ClaimsEdit::Patch(patch), NOW)?;
    }
    let stored = serde_json::to_string(&account).unwrap();
    assert_eq!(serde_json::from_str::<Account>(&stored).expect("the record can be read"), account);

    if push.claims.is_version_1() {
        return Ok(());
    }
    account.revoke(Target::User(USER.public_key().parse().unwrap()), FOREVER).unwrap();
    account.suspend().unwrap();
    account.render(&signing, SizeLimit::Full).expect("every account can be locked out");
    let served = AccountClaims::validate(&Jwt::verify(&account.served.jwt).unwrap());
    assert!(served.expect("a server loads the lock-out").is_locked_out());
    Ok(())
}
