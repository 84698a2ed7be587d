//! Turns the users of a server's configuration into logins.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::{
    claims::{AccountRef, UserKey, text::quote},
    logins::check_password_hash,
    model::{check_auth_name, read_access},
};

/// It has no `Debug`.
pub struct StaticUser {
    /// Of its login.
    pub name: String,
    pub account: AccountRef,
    /// The body of the login's `PUT`.
    pub login: Value,
}

#[derive(Default)]
pub struct Found {
    pub users: Vec<StaticUser>,
    /// Those that the callout is not asked about.
    pub auth_users: Vec<String>,
    /// What cannot be carried over, and why.
    pub left_out: Vec<(String, String)>,
}

type Block = Map<String, Value>;

pub fn find(settings: &Block) -> Found {
    let (mut found, none) = (Found::default(), Block::new());
    let authorization = block(settings, &["authorization"]).unwrap_or(&none);
    let callout = block(authorization, &["auth_callout", "auth_hook"]).unwrap_or(&none);
    let auth_users = BTreeSet::from_iter(texts(get(callout, &["auth_users", "users"])).unwrap_or_default());
    let defaults = get(authorization, &["default_permission", "default_permissions", "permissions"]);
    for user in users_of(authorization) {
        found.add(user, "$G", defaults, &auth_users);
    }
    if get(authorization, &["user", "username"]).is_some() {
        // Default permissions are only for the users in a list.
        let own = authorization.iter().filter(|(key, _)| is_among(key, &["user", "username", "pass", "password"]));
        found.add(&own.map(|(key, value)| (key.clone(), value.clone())).collect(), "$G", None, &auth_users);
    }
    for (name, account) in block(settings, &["accounts"]).unwrap_or(&none) {
        let account = account.as_object().unwrap_or(&none);
        users_of(account).for_each(|user| found.add(user, name, get(account, &["default_permissions"]), &auth_users));
    }
    found.left_out.extend(other_ways_in(settings, authorization).map(|(what, why)| (what, why.to_owned())));
    found
}

impl Found {
    fn add(&mut self, user: &Block, account: &str, defaults: Option<&Value>, auth_users: &BTreeSet<String>) {
        let id = get(user, &["nkey"]).or(get(user, &["user", "username"])).and_then(Value::as_str).unwrap_or_default();
        if auth_users.contains(id) {
            return self.auth_users.push(id.to_owned());
        }
        let is_taken = |new: &StaticUser| self.users.iter().any(|other| other.name == new.name);
        match login_of(user, id, account, defaults) {
            Ok(new) if !is_taken(&new) => self.users.push(new),
            outcome => {
                let why = outcome.err().unwrap_or_else(|| "an earlier user has this name".into());
                self.left_out.push((format!("user {} of account {}", quote(id), quote(account)), why));
            }
        }
    }
}

fn login_of(user: &Block, id: &str, account: &str, defaults: Option<&Value>) -> Result<StaticUser, String> {
    let account: AccountRef = account.parse().map_err(|error| format!("its account: {error}"))?;
    let (name, field, credential) = match (get(user, &["nkey"]), get(user, &["pass", "password"])) {
        // A login's name may not be a key.
        (Some(_), _) => {
            (format!("nkey-{}", &id.parse::<UserKey>().map_err(|error| error.to_string())?.as_str()[..16]), "nkey", id)
        }
        (None, Some(Value::String(hash))) if is_bcrypt(hash) => {
            check_password_hash(hash).map_err(|failure| failure.detail)?;
            (id.to_owned(), "password_hash", hash.as_str())
        }
        (None, Some(Value::String(password))) if !password.is_empty() => (id.to_owned(), "password", password.as_str()),
        _ => {
            return Err("it has no password; if it is mapped from a certificate, use `logins set --certificate`".into());
        }
    };
    check_auth_name(&name).map_err(|failure| failure.detail)?;
    if get(user, &["proxy_required"]) == Some(&Value::Bool(true)) {
        return Err("a login cannot ask for a proxy, as proxy_required does".into());
    }

    let mut login = Block::new();
    if let Some(written) = get(user, &["permission", "permissions", "authorization"]).or(defaults) {
        let own = permissions(written.as_object().ok_or("its permissions are not a block")?)?;
        login.extend((!own.is_empty()).then(|| ("permissions".into(), own.into())));
    }
    let types = texts(get(user, &["allowed_connection_types", "connection_types", "clients"]))?;
    if !types.is_empty() {
        let types = types.iter().map(|name| name.to_uppercase()).filter(|name| name != "IN_PROCESS");
        login.insert("connection_types".into(), types.collect());
    }
    let access = read_access(login.clone().into()).map_err(|error| error.to_string())?;
    access.check().map_err(|error| error.to_string())?;
    access.privileges.callout_problem().map_or(Ok(()), Err)?;
    login.extend([("account".into(), json!(account)), (field.into(), credential.into())]);
    Ok(StaticUser { name, account, login: login.into() })
}

/// As a user JWT has them. In both, an empty list restricts nothing.
fn permissions(written: &Block) -> Result<Block, String> {
    let mut permissions = Block::new();
    for (action, aliases) in [("pub", ["pub", "publish", "import"]), ("sub", ["sub", "subscribe", "export"])] {
        let (allow, deny) = match get(written, &aliases) {
            Some(Value::Object(rules)) => (get(rules, &["allow"]), get(rules, &["deny"])),
            allowed => (allowed, None),
        };
        let rules = [("allow", texts(allow)?), ("deny", texts(deny)?)].into_iter().filter(|(_, list)| !list.is_empty());
        let rules: Block = rules.map(|(rule, list)| (rule.to_owned(), list.into())).collect();
        permissions.extend((!rules.is_empty()).then(|| (action.to_owned(), rules.into())));
    }
    // In both, 0 stands for the server's default.
    let (max, ttl) = match get(written, &["allow_responses", "publish_allow_responses"]) {
        None | Some(Value::Bool(false)) => return Ok(permissions),
        Some(Value::Object(limits)) => (
            get(limits, &["max", "max_msgs", "max_messages", "max_responses"]).map_or(Some(0), count),
            get(limits, &["expires", "expiration", "ttl"]).map_or(Some(0), |time| nanoseconds(time.as_str()?)),
        ),
        Some(_) => (Some(0), Some(0)),
    };
    let (max, ttl) = max.zip(ttl).ok_or("the max or the expires of its allow_responses cannot be read")?;
    permissions.insert("resp".into(), json!({"max": max, "ttl": ttl}));
    Ok(permissions)
}

/// Servers read `1k` as 1000, and `1kb` as 1024.
fn count(value: &Value) -> Option<i64> {
    let written = || value.as_str()?.to_lowercase().replace("kb", "kib").parse::<bytesize::ByteSize>().ok();
    value.as_i64().or_else(|| written()?.as_u64().try_into().ok())
}

fn nanoseconds(duration: &str) -> Option<i64> {
    let (sign, amount) = duration.strip_prefix('-').map_or((1, duration), |amount| (-1, amount));
    Some(sign * i64::try_from(humantime::parse_duration(amount).ok()?.as_nanos()).ok()?)
}

/// The ways in that no login can stand for.
fn other_ways_in<'a>(settings: &'a Block, authorization: &'a Block) -> impl Iterator<Item = (String, &'static str)> {
    const TOKEN: &str = "claimward makes its tokens itself; use `logins set --generate-token`";
    const ANONYMOUS: &str = "it lets clients in without a credential; remove it, and give them logins";
    const OWN: &str = "its clients log in apart from the others; make logins for them, and remove it";
    let mut found = Vec::new();
    found.extend(
        get(settings, &["operator", "operators", "root", "roots"]).map(|_| ("operator".into(), "its users are JWTs")),
    );
    found.extend(get(authorization, &["token"]).map(|_| ("authorization.token".into(), TOKEN)));
    found.extend(get(settings, &["no_auth_user"]).map(|_| ("no_auth_user".into(), ANONYMOUS)));
    for names in [&["leafnodes", "leaf"][..], &["websocket", "ws"], &["mqtt"]] {
        let Some(listener) = block(settings, names) else { continue };
        let own = block(listener, &["authorization", "authentication"]);
        let has_users = own.and_then(|own| get(own, &["user", "username", "users", "token", "nkey"]));
        found.extend(has_users.map(|_| (format!("{}.authorization", names[0]), OWN)));
        found.extend(get(listener, &["no_auth_user"]).map(|_| (format!("{}.no_auth_user", names[0]), ANONYMOUS)));
    }
    found.into_iter()
}

fn is_bcrypt(password: &str) -> bool {
    matches!(password.as_bytes(), [b'$', b'2', b'a' | b'b' | b'x' | b'y', b'$', b'0'..=b'9', b'0'..=b'9', b'$', ..])
}

fn users_of(holder: &Block) -> impl Iterator<Item = &Block> {
    get(holder, &["users"]).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
}

/// One text, or a list of them.
fn texts(value: Option<&Value>) -> Result<Vec<String>, String> {
    let items = value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    items.iter().map(|item| item.as_str().map(str::to_owned).ok_or("a list has what is no text".into())).collect()
}

fn block<'a>(holder: &'a Block, names: &[&str]) -> Option<&'a Block> {
    get(holder, names)?.as_object()
}

fn get<'a>(holder: &'a Block, names: &[&str]) -> Option<&'a Value> {
    holder.iter().rfind(|(key, _)| is_among(key, names)).map(|(_, value)| value)
}

/// Servers ignore the case of a key.
fn is_among(key: &str, names: &[&str]) -> bool {
    names.iter().any(|name| key.eq_ignore_ascii_case(name))
}
