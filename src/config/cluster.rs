//! A `[clusters.NAME]` table, in either mode.

use std::time::Duration;

use super::{
    Callout, ClusterConfig, ConfigError, Mode, OwnUser,
    check::{duration, duration_or_never},
    file,
    inputs::Inputs,
    own_user::NEEDS_OPERATOR,
    tls,
};
use crate::{
    claims::{AccountKey, AccountSeed, Credentials, CurveSeed, Operator, OperatorSeed, User},
    model::Push,
};

/// What the modes differ in.
struct Trust {
    operator: Option<Operator>,
    seed: Option<OperatorSeed>,
    previous_seed: Option<OperatorSeed>,
    preload: Vec<Push>,
    system_user: Result<OwnUser, String>,
}

pub(super) fn check(at: &str, settings: &file::Cluster, inputs: &mut Inputs) -> Result<ClusterConfig, ConfigError> {
    let key = |name| format!("{at}.{name}");
    let Trust { operator, seed, previous_seed, preload, system_user } = match settings.mode {
        Mode::Operator => with_operator(at, settings, inputs)?,
        Mode::Config => without_operator(at, settings, inputs)?,
    };
    let deadline = duration(&key("deadline"), settings.deadline.as_deref().unwrap_or("4s"))?;
    if deadline > Duration::from_secs(60) {
        return Err(ConfigError::new(key("deadline"), "must be at most 60s"));
    }
    Ok(ClusterConfig {
        url: settings.url.parse().map_err(|problem| ConfigError::new(key("url"), problem))?,
        operator,
        seed,
        previous_seed,
        system_user,
        preload,
        callout: settings.callout.as_ref().map(|it| callout(&key("callout"), it, settings.mode, inputs)).transpose()?,
        replication: None,
        tls: tls::client(at, settings, inputs)?,
        deadline,
        forget_after: duration_or_never(&key("forget_after"), settings.forget_after.as_deref().unwrap_or("never"))?,
        audit_interval: duration(&key("audit_interval"), settings.audit_interval.as_deref().unwrap_or("5m"))?,
    })
}

fn without_operator(at: &str, settings: &file::Cluster, inputs: &mut Inputs) -> Result<Trust, ConfigError> {
    let misplaced = [
        ("operator_jwt_file", settings.operator_jwt_file.is_some()),
        ("operator_seed_file", settings.operator_seed_file.is_some()),
        ("previous_operator_seed_file", settings.previous_operator_seed_file.is_some()),
        ("system_creds_file", settings.system_creds_file.is_some()),
        ("preload", !settings.preload.is_empty()),
    ];
    if let Some((name, _)) = misplaced.into_iter().find(|(_, is_set)| *is_set) {
        return Err(ConfigError::new(format!("{at}.{name}"), NEEDS_OPERATOR));
    } else if settings.callout.is_none() {
        return Err(ConfigError::new(
            format!("{at}.callout"),
            "is missing; in config mode every client comes through it",
        ));
    }
    let system_user = Ok(settings.user_keys().read(at, inputs)?);
    Ok(Trust { operator: None, seed: None, previous_seed: None, preload: Vec::new(), system_user })
}

fn with_operator(at: &str, settings: &file::Cluster, inputs: &mut Inputs) -> Result<Trust, ConfigError> {
    let key = |name| format!("{at}.{name}");
    settings.user_keys().refuse(at)?;
    let operator_file =
        settings.operator_jwt_file.as_ref().ok_or_else(|| ConfigError::new(key("operator_jwt_file"), "is missing"))?;
    let operator = inputs.parse(&key("operator_jwt_file"), operator_file, Operator::read)?;
    let listed_seed = |text: &str| match OperatorSeed::read(text).map_err(|error| error.to_string())? {
        seed if operator.trusts(seed.public()) => Ok(seed),
        seed if seed.public() == operator.key => {
            Err("this is the identity seed of an operator in strict signing-key mode; use a signing key's seed"
                .to_owned())
        }
        seed => Err(format!("the operator JWT does not list this seed's key, {}", seed.public())),
    };
    let seed =
        settings.operator_seed_file.as_ref().map(|input| inputs.parse(&key("operator_seed_file"), input, listed_seed));
    let previous = settings.previous_operator_seed_file.as_ref();
    let previous_seed =
        previous.map(|input| inputs.parse(&key("previous_operator_seed_file"), input, OperatorSeed::read));
    let preload = settings
        .preload
        .iter()
        .map(|input| inputs.parse(&key("preload"), input, Push::read))
        .collect::<Result<_, _>>()?;

    let credentials = credentials(&key("system_creds_file"), settings, &operator, inputs);
    if let (Some(input), Ok(credentials)) = (&settings.system_account, &credentials) {
        inputs.parse("", input, |text| {
            match text.trim().parse::<AccountKey>().map_err(|error| error.to_string())? {
                key if key == credentials.user.account => Ok(()),
                key => Err(format!("is {key}, and the system credentials are of account {}", credentials.user.account)),
            }
        })?;
    }
    let unusable = |error| format!("the system credentials cannot be used: {error}");
    Ok(Trust {
        operator: Some(operator),
        seed: seed.transpose()?,
        previous_seed: previous_seed.transpose()?,
        preload,
        system_user: credentials.map(OwnUser::Jwt).map_err(unusable),
    })
}

fn callout(at: &str, settings: &file::Callout, mode: Mode, inputs: &mut Inputs) -> Result<Callout, ConfigError> {
    if mode == Mode::Operator && (settings.allow_system_account || settings.allow_callout_account) {
        let problem = "allow_system_account and allow_callout_account are for a cluster with mode = \"config\"";
        return Err(ConfigError::new(at, problem));
    }
    let xkey = settings
        .xkey_seed_file
        .as_ref()
        .map(|input| inputs.parse(&format!("{at}.xkey_seed_file"), input, CurveSeed::read));
    Ok(Callout {
        user: settings.user_keys().or_creds(&settings.creds_file, mode, at, inputs)?,
        issuer: inputs.parse(&format!("{at}.issuer_seed_file"), &settings.issuer_seed_file, AccountSeed::read)?,
        xkey: xkey.transpose()?,
        allows_system_account: settings.allow_system_account,
        allows_callout_account: settings.allow_callout_account,
    })
}

fn credentials(
    key: &str,
    settings: &file::Cluster,
    operator: &Operator,
    inputs: &mut Inputs,
) -> Result<Credentials, ConfigError> {
    let Some(creds) = &settings.system_creds_file else {
        return Err(ConfigError::new(key, "is not set, nor are NATS_SYSTEM_USER_JWT and NATS_SYSTEM_USER_SEED"));
    };
    let user = inputs.parse(key, creds, User::read)?;
    if let Some(system) = operator.system_account.filter(|&system| system != user.account) {
        let problem = format!("they are of account {}, and the operator's system account is {system}", user.account);
        return Err(ConfigError::new(key, problem));
    }
    inputs.parse(key, settings.system_seed.as_ref().unwrap_or(creds), |seed| Credentials::read(user.jwt.token(), seed))
}
