//! The placeholders of a role's subjects, which servers fill in from each user's name, key and tags.

use serde_json::Value;

use super::{
    ClaimError, Release,
    jwt::{list, string},
    subject,
    text::quote,
};

/// Newer servers refuse a user whose tags make more subjects of one list.
const MAX_EXPANSIONS: usize = 4096;

/// Whether a text can stand in a subject without reaching other subjects. `$` starts the servers' own.
pub fn is_plain_token(text: &str) -> bool {
    let is_unsafe = |c: char| matches!(c, '.' | '*' | '>') || c.is_whitespace() || c.is_control();
    (1..=256).contains(&text.len()) && !text.starts_with('$') && !is_for_replies(text) && !text.contains(is_unsafe)
}

/// Whether clients or servers begin their reply subjects with this token.
pub(super) fn is_for_replies(token: &str) -> bool {
    token.starts_with("_INBOX") || matches!(token, "_R_" | "_GR_")
}

/// Servers fill in one placeholder after another, so a value with braces could bring a further one.
pub(super) fn check_value(at: &str, value: &str) -> Result<(), ClaimError> {
    if is_plain_token(value) && !value.contains(['{', '}']) {
        return Ok(());
    }
    let problem = "could widen a role's subjects; write one word without .*>{} that does not begin with $ or _INBOX";
    Err(ClaimError::invalid(at, format!("{} {problem}", quote(value))))
}

pub(super) fn is_tag_key(key: &str) -> bool {
    key.starts_with(|c: char| c.is_ascii_alphanumeric())
        && key.len() <= 64
        && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Who is given a role, with the name that servers know it by.
#[derive(Clone, Copy)]
pub enum Member<'a> {
    User(&'a str),
    Login(&'a str),
    /// Its name has the token's subject, which may be any text.
    Rule,
}

/// The subject with `*` for each placeholder.
pub(super) fn widest(subject: &str) -> String {
    subject.split('.').map(|token| if token.contains("{{") { "*" } else { token }).collect::<Vec<_>>().join(".")
}

enum Placeholder {
    Name,
    UserKey,
    AccountKey,
    Tag(String),
}

impl Placeholder {
    /// As 2.10 reads one: a whole token, without spaces.
    fn read(token: &str) -> Option<Self> {
        match token.strip_prefix("{{")?.strip_suffix(")}}")?.split_once('(')? {
            ("name", "") => Some(Self::Name),
            ("subject", "") => Some(Self::UserKey),
            ("account-subject", "") => Some(Self::AccountKey),
            ("tag", key) if is_tag_key(key.trim_start_matches('_')) => Some(Self::Tag(key.to_lowercase())),
            _ => None,
        }
    }
}

/// Each list of subjects, with its name.
fn lists(template: &Value) -> impl Iterator<Item = (String, Vec<&str>)> {
    [("pub", "allow"), ("pub", "deny"), ("sub", "allow"), ("sub", "deny")]
        .into_iter()
        .map(|(action, rule)| (format!("{action}.{rule}"), list(&template[action][rule]).iter().map(string).collect()))
}

/// Refuses what some server would not fill in as it is meant.
pub(super) fn check_template(template: &Value) -> Result<(), ClaimError> {
    for (at, subjects) in lists(template) {
        let mut tokens = subjects.iter().flat_map(|subject| subject.split('.'));
        if let Some(token) = tokens.find(|token| token.contains("{{") && Placeholder::read(token).is_none()) {
            let known =
                "{{name()}}, {{subject()}}, {{account-subject()}} or {{tag(KEY)}}, as a whole token without spaces";
            return Err(ClaimError::invalid(&at, format!("{} is no placeholder; write {known}", quote(token))));
        }
        let has_a_tag_twice = |subject: &&&str| {
            let tags = || subject.split('.').filter(|token| token.starts_with("{{tag("));
            tags().any(|tag| tags().filter(|other| *other == tag).count() > 1)
        };
        if let Some(subject) = subjects.iter().find(has_a_tag_twice) {
            return Err(ClaimError::invalid(
                &at,
                format!("{} has a tag twice, which servers fill in differently", quote(subject)),
            ));
        }
        if subjects.iter().any(|subject| subject.contains("{{"))
            && let Some(queue) = subjects.iter().find(|subject| subject.contains(' '))
        {
            let problem = "names a queue, which servers do not take in a list with a placeholder or a private inbox";
            return Err(ClaimError::invalid(&at, format!("{} {problem}", quote(queue))));
        }
    }
    Ok(())
}

/// Refuses a user that servers would turn away, or whose name would widen a subject. Returns a sentence for each
/// subject that the user does not get.
pub(super) fn check_user(template: &Value, member: Member, tags: &[String]) -> Result<Vec<String>, ClaimError> {
    let mut warnings = Vec::new();
    for (at, subjects) in lists(template) {
        let mut total = 0_usize;
        for subject in subjects {
            let unfit = |cause| ClaimError::invalid("role", format!("the placeholder in {} {cause}", quote(subject)));
            let mut expansions = 1_usize;
            for placeholder in subject.split('.').filter_map(Placeholder::read) {
                expansions = expansions.saturating_mul(match (placeholder, member) {
                    (Placeholder::Name, Member::User("")) => 0,
                    (Placeholder::Name, Member::User(name) | Member::Login(name)) => {
                        check_value("name", name).map(|()| 1)?
                    }
                    (Placeholder::Name, Member::Rule) => {
                        return Err(unfit(
                            "cannot be an issuer's identity, which may have dots and wildcards; use a tag such as \"user:{{sub}}\"",
                        ));
                    }
                    (Placeholder::UserKey, Member::Login(_) | Member::Rule) => {
                        return Err(unfit("is a new key at each connection through the callout; use a tag"));
                    }
                    (Placeholder::UserKey | Placeholder::AccountKey, _) => 1,
                    (Placeholder::Tag(key), _) => {
                        tags.iter().filter(|tag| tag.split_once(':').is_some_and(|(own, _)| own == key)).count()
                    }
                });
            }
            total = total.saturating_add(expansions);
            let lack = || format!("the role's {at} has {}, and this user lacks that name or tag", quote(subject));
            match expansions {
                0 if at.ends_with("deny") => return Err(ClaimError::Invalid(lack() + ", so servers would refuse it")),
                0 => warnings.push(lack() + ", so it does not get that subject"),
                _ => {}
            }
        }
        if total > MAX_EXPANSIONS {
            return Err(ClaimError::invalid(
                "tags",
                format!("make more than {MAX_EXPANSIONS} subjects of the role's {at}"),
            ));
        }
    }
    Ok(warnings)
}

/// The claims from which a server fills in a template.
pub(super) struct UserFacts<'a> {
    pub user: &'a Value,
    pub account: &'a Value,
    pub release: Release,
}

impl UserFacts<'_> {
    /// `None` if servers do not know the placeholder.
    fn values(&self, placeholder: &str) -> Option<Vec<&str>> {
        let placeholder = placeholder.trim().to_lowercase();
        let (holder, key) = match placeholder.strip_suffix(')')?.split_once('(')? {
            ("name", "") => return Some(vec![string(&self.user["name"])]),
            ("subject", "") => return Some(vec![string(&self.user["sub"])]),
            ("account-name", "") => return Some(vec![string(&self.account["name"])]),
            ("account-subject", "") => return Some(vec![string(&self.user["nats"]["issuer_account"])]),
            ("tag", key) => (self.user, key),
            ("account-tag", key) => (self.account, key),
            _ => return None,
        };
        let tags = list(&holder["nats"]["tags"]).iter().filter_map(|tag| string(tag).split_once(':'));
        Some(tags.filter(|(own, _)| *own == key).map(|(_, value)| value).collect())
    }

    fn subjects(&self, template: &str) -> Option<Vec<String>> {
        // 2.10 takes only whole tokens for placeholders, and gives each place of one its own value.
        let is_old = self.release < Release::V2_11;
        let whole =
            template.split('.').filter_map(|token| token.strip_prefix("{{")?.strip_suffix("}}")).filter(|_| is_old);
        let anywhere =
            template.split("{{").skip(1).filter_map(|part| Some(part.split_once("}}")?.0)).filter(|_| !is_old);
        let mut subjects = vec![template.to_owned()];
        for placeholder in whole.chain(anywhere) {
            let values = self.values(placeholder).or(is_old.then(Vec::new))?;
            let (written, places) = (format!("{{{{{placeholder}}}}}"), if is_old { 1 } else { usize::MAX });
            if values.len() * subjects.len() > MAX_EXPANSIONS {
                return None;
            }
            subjects = subjects
                .iter()
                .flat_map(|subject| values.iter().map(|value| subject.replacen(&written, value, places)))
                .collect();
        }
        Some(subjects)
    }
}

/// A scoped key's template, filled in for one user. `None` if a server would refuse the user.
pub(super) fn expand(template: &Value, facts: &UserFacts) -> Option<Value> {
    let mut fields = template.clone();
    for action in ["pub", "sub"] {
        let filled = |rule| {
            let entries: Vec<&str> = list(&template[action][rule]).iter().map(string).collect();
            if !entries.iter().any(|entry| entry.contains("{{")) {
                return Some(entries.into_iter().map(str::to_owned).collect());
            }
            let mut all = Vec::<String>::new();
            for entry in entries {
                let subjects = facts.subjects(entry)?;
                // What cannot be filled in is left out of an allow list. It cannot be left out of a deny list.
                if rule == "deny" && (subjects.is_empty() || !subjects.iter().all(|subject| subject::is_valid(subject)))
                {
                    return None;
                }
                all.extend(subjects.into_iter().filter(|subject| subject::is_valid(subject)));
            }
            Some(all)
        };
        let (allow, mut deny) = (filled("allow")?, filled("deny")?);
        if allow.is_empty() && !list(&template[action]["allow"]).is_empty() {
            deny.push(">".into());
        }
        // Beside a deny list, a server takes an empty allow list to allow nothing.
        fields[action] = serde_json::json!({"allow": (!allow.is_empty()).then_some(allow), "deny": deny});
    }
    Some(fields)
}
