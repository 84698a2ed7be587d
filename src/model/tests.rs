use serde_json::json;

use super::*;
use crate::claims::*;

const NOW: UnixTime = 1_000_000;

struct Fixture {
    seed: OperatorSeed,
    operator: Operator,
    claims: AccountClaims,
}

impl Fixture {
    fn new() -> Self {
        let (seed, key) = (OperatorSeed::generate(), AccountSeed::generate().public());
        let operator =
            Operator::read(&Operator::issue(&OperatorSeed::generate(), "op", seed.public(), key, 1)).unwrap();
        Self { seed, operator, claims: AccountClaims::unlimited(key, "orders") }
    }

    fn signing(&self) -> Signing<'_> {
        Signing {
            operator: &self.operator,
            seed: Some(self.seed.clone()),
            retired: Vec::new(),
            trusted_by_servers: None,
            max_bytes: 2000,
            now: NOW,
        }
    }

    fn push(&self, account: Option<Account>, claims: &AccountClaims, issued_at: UnixTime) -> Result<Account, Failure> {
        let push = Push::read(&claims.sign(&self.seed, issued_at))?;
        let account = account.unwrap_or_else(|| Account::new(push.key, "main", false, push.source()));
        let mut account = push.apply(account, PushOptions::default(), NOW)?;
        account.render(&self.signing(), SizeLimit::KeepReserve)?;
        Ok(account)
    }

    fn account(&self) -> Account {
        self.push(None, &self.claims, NOW).unwrap()
    }
}

fn user() -> Target {
    Target::User(UserSeed::generate().public())
}

#[test]
fn the_source_is_served_as_it_is_unless_its_iat_does_not_rise() {
    let fixture = Fixture::new();
    let first = fixture.account();
    assert_eq!((first.generation, &first.served.jwt), (1, &fixture.claims.sign(&fixture.seed, NOW)));
    assert_eq!(fixture.push(Some(first.clone()), &fixture.claims, NOW).unwrap(), first);

    let renamed = fixture.claims.patched(&json!({"name": "billing"})).unwrap();
    let second = fixture.push(Some(first), &renamed, NOW).unwrap();
    assert_eq!((second.generation, second.served.issued_at, second.served.name.as_str()), (2, NOW + 1, "billing"));
    assert_eq!(fixture.push(Some(second.clone()), &renamed, NOW).unwrap(), second);
    assert_eq!(fixture.push(Some(second), &renamed, NOW - 1).unwrap_err().code, Code::Stale);
}

#[test]
fn a_servers_copy_of_a_jwt_that_was_forced_out_is_no_news() {
    let fixture = Fixture::new();
    let (account, at) = (fixture.account(), |time| Push::read(&fixture.claims.sign(&fixture.seed, time)).unwrap());
    let mut forced = at(NOW - 9).apply(account, PushOptions { force: true, restore: false }, NOW).unwrap();
    assert_eq!(forced.source, at(NOW - 9).source());
    forced.served.issued_at = 0;
    assert!(!at(NOW).is_news_to(&forced).unwrap());
    assert!(at(NOW + 1).is_news_to(&forced).unwrap());
}

#[test]
fn a_pulled_jwt_cannot_bring_back_the_signing_key_of_a_deleted_account() {
    let fixture = Fixture::new();
    let (mut account, own) = (fixture.account(), AccountSeed::generate().public());
    account.add_own_key(own, Sealed("sealed".into()), None).unwrap();
    account.render(&fixture.signing(), SizeLimit::KeepReserve).unwrap();
    let pulled = Push::read(&account.served.jwt).unwrap();
    assert_eq!(pulled.claims.json()["nats"]["signing_keys"], json!([own]));

    account.delete(Purge::NotAsked);
    account.render(&fixture.signing(), SizeLimit::Full).unwrap();
    assert_eq!(account.own_seed(None), None);
    let options = PushOptions { restore: true, force: false };
    assert_eq!(pulled.apply(account.clone(), options, NOW).unwrap_err().code, Code::Deleted);
    account.overlay.ending = false;
    let mut restored = pulled.apply(account, options, NOW).unwrap();
    restored.render(&fixture.signing(), SizeLimit::KeepReserve).unwrap();
    assert_eq!(restored.served_claims().unwrap().json()["nats"]["signing_keys"], json!([]));
}

#[test]
fn revoking_everyone_drops_only_the_entries_that_it_covers() {
    let mut account = Fixture::new().account();
    let (early, same, late) = (user(), user(), user());
    for (target, time) in [(early, 5), (same, 10), (late, 11), (Target::Everyone, 10), (Target::Everyone, 7), (late, 3)]
    {
        account.revoke(target, time).unwrap();
    }
    assert_eq!(account.overlay.revocations, [(Target::Everyone, 10), (late, 11)].into());
}

#[test]
fn an_account_of_any_size_that_was_taken_can_be_revoked_with_a_star_and_locked_out() {
    let fixture = Fixture::new();
    let padded = |bytes| fixture.push(None, &fixture.claims.patched(&json!({"name": "n".repeat(bytes)})).unwrap(), NOW);
    let mut account = (700..1200).step_by(8).map_while(|bytes| padded(bytes).ok()).last().unwrap();
    assert_eq!(padded(1200).unwrap_err().code, Code::TooLarge);

    account.revoke(Target::Everyone, NOW).unwrap();
    account.render(&fixture.signing(), SizeLimit::Full).unwrap();
    // As if max_payload had been lowered since these were added.
    (0..20).for_each(|_| account.revoke(user(), FAR_FUTURE).unwrap());
    account.suspend().unwrap();
    account.render(&fixture.signing(), SizeLimit::Full).unwrap();
    assert!(account.served_claims().unwrap().is_locked_out());
    assert_eq!(account.overlay.revocations.len(), 21);
}

#[test]
fn a_lock_out_remembers_what_the_replaced_jwt_imported() {
    let fixture = Fixture::new();
    let exporter = AccountSeed::generate().public();
    let import = json!({"nats": {"imports": [{"subject": "a", "type": "stream", "account": exporter}]}});
    let mut account = fixture.push(None, &fixture.claims.patched(&import).unwrap(), NOW).unwrap();
    account.suspend().unwrap();
    account.render(&Signing { now: NOW + 3600, ..fixture.signing() }, SizeLimit::Full).unwrap();
    assert_eq!(account.imports, [exporter].into());
    account.sign_again(&Signing { now: NOW + 7200, ..fixture.signing() }).unwrap();
    assert!(account.imports.is_empty());
}

#[test]
fn a_rotation_follows_the_configured_key() {
    let [a, b, c] = [(); 3].map(|()| OperatorSeed::generate().public());
    let mut record = ClusterRecord::new("a".parse().unwrap(), String::new());
    let step = |record: &ClusterRecord| record.rotation.map(|rotation| (rotation.from, rotation.to, rotation.phase));
    record.aim_at(a);
    assert_eq!((record.signing_key, step(&record)), (Some(a), None));
    record.aim_at(b);
    assert_eq!((record.signing_key, step(&record)), (Some(a), Some((a, b, Phase::Waiting))));
    record.aim_at(a);
    assert_eq!(step(&record), None);

    record.aim_at(b);
    record.begin_signing();
    record.aim_at(c);
    assert_eq!(step(&record), Some((b, c, Phase::Waiting)));
    record.aim_at(b);
    assert_eq!(step(&record), Some((a, b, Phase::Signing)));
    record.aim_at(a);
    record.begin_signing();
    assert_eq!((record.signing_key, record.retired_keys), (Some(a), vec![b]));
}

#[test]
fn order_case_and_the_default_port_do_not_change_a_url() {
    let url = |text: &str| text.parse::<ClusterUrl>();
    assert_eq!(url("NATS://B.example , a.example:4222/,"), url("nats://a.example,nats://b.example:4222"));
    assert_eq!(url("[::1]").unwrap().to_string(), "nats://[::1]:4222");
    assert_ne!(url("nats://a:4223"), url("nats://a"));
    for wrong in ["", "http://a", "nats://user:secret@a", "nats://a/path", "nats://a:99999"] {
        assert!(url(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn a_creation_frees_its_claims_only_when_it_can_never_finish() {
    let mut account = Fixture::new().account();
    let creation = Creation { account: account.key, cluster: "main".into(), until: NOW, reported: false };
    assert_eq!(creation.progress(None, NOW - 1), Progress::Running);
    assert_eq!(creation.progress(None, NOW), Progress::Failed);
    for (lifecycle, now, expected) in [
        (Lifecycle::Pending { until: NOW }, NOW - 1, Progress::Running),
        (Lifecycle::Pending { until: NOW }, NOW, Progress::Failed),
        (Lifecycle::Deleted { purge: Purge::Done, abandoned: true }, NOW - 1, Progress::Failed),
        (Lifecycle::Deleted { purge: Purge::NotAsked, abandoned: false }, NOW, Progress::Deleted),
        (Lifecycle::Suspended, NOW, Progress::Finished),
    ] {
        account.overlay.lifecycle = lifecycle;
        assert_eq!(creation.progress(Some(&account), now), expected, "{lifecycle:?}");
    }
}

#[test]
fn times_and_durations_read_as_written() {
    assert_eq!(parse_time("1970-01-01T01:01:40.9+01:00"), Ok(100));
    assert_eq!(parse_time("100"), Ok(100));
    assert_eq!(parse_duration("30d").unwrap().as_secs(), 30 * 86400);
    assert_eq!((rfc3339(100).as_deref(), rfc3339(FOREVER)), (Some("1970-01-01T00:01:40Z"), None));
    for wrong in ["-1", "2030-01-31", "soon"] {
        assert!(parse_time(wrong).is_err(), "{wrong}");
    }
    for wrong in ["90", "0s", "5M", "-1s", "1000y"] {
        assert!(parse_duration(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn a_far_dated_user_extends_only_what_was_meant_to_keep_it_out_for_all_time() {
    let (fixture, user) = (Fixture::new(), UserSeed::generate().public());
    for (revoked_until, is_suspended, reach) in [
        (None, false, None),
        (Some(NOW), false, Some(NOW)),
        (Some(FAR_FUTURE), false, Some(FOREVER)),
        (None, true, Some(FOREVER)),
    ] {
        let mut account = Account { identity_dropped: true, ..fixture.account() };
        revoked_until.into_iter().for_each(|time| account.revoke(Target::User(user), time).unwrap());
        is_suspended.then(|| account.suspend().unwrap());
        account.render(&fixture.signing(), SizeLimit::Full).unwrap();
        for who in [Some(user), None] {
            assert_eq!(account.is_denied_until_9999(&account.served_claims().unwrap(), who), reach == Some(FOREVER));
        }

        account.extend_denials_of(user);
        account.render(&fixture.signing(), SizeLimit::Full).unwrap();

        assert_eq!(account.served_claims().unwrap().revoked_until(user), reach);
    }
}

#[test]
fn a_jwt_that_is_stored_without_a_look_at_the_servers_outdates_only_what_the_store_has_served() {
    let (fixture, (lifted, lost)) = (Fixture::new(), (user(), user()));
    let mut claims = fixture.claims.clone();
    claims.revoke(&[(lifted, NOW)].into());
    let snapshot = fixture.push(None, &claims, NOW - 100).unwrap();
    let mut later = snapshot.clone();
    later.revoke(lost, FAR_FUTURE).unwrap();
    later.render(&Signing { now: NOW - 50, ..fixture.signing() }, SizeLimit::Full).unwrap();

    // The first and the last of these let a user back in.
    let mut imported = snapshot.clone();
    for (claims, issued_at) in [(&fixture.claims, NOW - 2), (&claims, NOW - 1), (&fixture.claims, NOW)] {
        let earlier = imported;
        imported = fixture.push(Some(earlier.clone()), claims, issued_at).unwrap();
        imported.keep_watermarks_of(&earlier, false).unwrap();

        let mut account = imported.clone();
        account.adopt(&ObservedJwt::read(&snapshot.served.jwt).unwrap(), NOW).unwrap();
        assert!(account.overlay.revocations.is_empty());
        account.adopt(&ObservedJwt::read(&later.served.jwt).unwrap(), NOW).unwrap();
        assert!(account.overlay.revocations.contains_key(&lost), "after the push of {issued_at}");
    }
}

#[test]
fn only_old_revocations_of_users_issued_here_are_shortened() {
    let (mut account, [ours, foreign]) = (Fixture::new().account(), [user(), user()]);
    account.overlay.revocations = [(ours, FOREVER), (foreign, FOREVER)].into();
    let mut on_purpose = account.clone();
    on_purpose.revoke(user(), FOREVER).unwrap();

    for (mut account, expected) in [(account, FAR_FUTURE), (on_purpose, FOREVER)] {
        account.shorten_revocations(|user| Ok::<_, ()>(Target::User(user) == ours)).unwrap();
        assert_eq!([ours, foreign].map(|user| account.overlay.revocations[&user]), [expected, FOREVER]);
    }
}

/// Whatever has happened to an account, none of its earlier JWTs changes it, and a copy from any earlier point comes
/// to deny all that its latest JWT does.
#[test]
fn adoption_tells_an_accounts_earlier_jwts_from_those_that_it_has_lost() {
    let (fixture, users) = (Fixture::new(), [user(), user()]);
    let apply = |account: &mut Account, step: usize| match step {
        0 | 1 => account.revoke(users[step], FAR_FUTURE).unwrap(),
        2 => drop(account.lift(users[0]).unwrap()),
        3 => account.suspend().unwrap(),
        4 => account.resume(NOW).unwrap(),
        _ => {
            let exports = json!([{"subject": format!("s{}", account.generation), "type": "stream"}]);
            let claims = account.source_claims().unwrap().patched(&json!({"nats": {"exports": exports}})).unwrap();
            account.replace_claims(claims, NOW).unwrap();
        }
    };
    for steps in (0..6_usize.pow(4)).map(|n| [1, 6, 36, 216].map(|place| n / place % 6)) {
        let mut history = vec![fixture.account()];
        for step in steps {
            let mut account = history.last().unwrap().clone();
            apply(&mut account, step);
            account.render(&fixture.signing(), SizeLimit::Full).unwrap();
            history.push(account);
        }
        let (latest, found) =
            (history.last().unwrap(), |account: &Account| ObservedJwt::read(&account.served.jwt).unwrap());
        for earlier in &history {
            let mut unchanged = latest.clone();
            unchanged.adopt(&found(earlier), NOW).unwrap();
            assert_eq!(&unchanged, latest, "{steps:?} from generation {}", earlier.generation);

            let mut restored = earlier.clone();
            restored.adopt(&found(latest), NOW).unwrap();
            assert!(!restored.relaxes(latest).unwrap(), "{steps:?} from generation {}", earlier.generation);
        }
    }
}

#[test]
fn a_log_of_format_1_has_the_fields_that_its_readers_need() {
    let account = Account::new(AccountSeed::generate().public(), "main", false, Source::pushed("a.b.c"));
    let entry = Entry::new("id".into(), Change::Account(account.clone().into()));
    let required = ["explicit_cluster", "replaced_issued_at", "overlay/standing", "overlay/ending", "imports"];

    for format in [1, 2] {
        let bytes = entry.encode(format).unwrap();
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
        for field in required.into_iter().chain(["served/expiry_generation", "served/reservation/disk"]) {
            assert_eq!(json.pointer(&format!("/change/account/{field}")).is_some(), format == 1, "{field}");
        }
        assert!(
            matches!(serde_json::from_slice::<Entry>(&bytes).unwrap().change, Change::Account(read) if *read == account)
        );
    }
}
