//! What a user, a login or an issuer's rule is given: a role, or privileges of its own.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    ClaimError, Inbox, Permissions, Privileges, Release,
    placeholders::{self, Member, UserFacts, check_value, is_tag_key},
    text::quote,
    wildcard_gaps::close_gaps,
};

const MAX_TAGS: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct UserAccess {
    /// A role of the account. It excludes all other fields but `tags`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Each is `key:value`, for a role's `{{tag(key)}}`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(flatten)]
    pub privileges: Privileges,
}

impl UserAccess {
    pub fn check(&self) -> Result<(), ClaimError> {
        if self.role.is_some() && self.privileges != Privileges::default() {
            let others = Privileges::FIELDS.join(", ");
            return Err(ClaimError::invalid("role", format!("the role decides {others}; leave those out")));
        }
        if self.tags.len() > MAX_TAGS {
            return Err(ClaimError::invalid("tags", format!("there may be {MAX_TAGS}")));
        }
        for tag in &self.tags {
            let Some((_, value)) = tag.split_once(':').filter(|(key, _)| is_tag_key(key)) else {
                let problem = "is no tag; write key:value, with a key of letters, digits, _ and -";
                return Err(ClaimError::invalid("tags", format!("{} {problem}", quote(tag))));
            };
            check_value("tags", value)?;
        }
        self.privileges.check_without_role()
    }

    /// For a user who keeps its JWT. Its role may use `{{name()}}` later, when nobody is asked any more.
    pub fn check_lasting_name(&self, name: &str) -> Result<(), ClaimError> {
        if self.role.is_none() || name.is_empty() { Ok(()) } else { check_value("name", name) }
    }

    /// Refuses a user that does not fit its role's placeholders. Returns a sentence for each subject that it misses.
    pub fn check_against(&self, role: &Privileges, member: Member) -> Result<Vec<String>, ClaimError> {
        placeholders::check_user(&role.template()?, member, &self.all_tags(&Inbox::of("")))
    }

    /// Whether it has only what releases without roles know.
    pub fn has_only_permissions(&self) -> bool {
        let privileges = Privileges { permissions: self.privileges.permissions.clone(), ..Privileges::default() };
        *self == Self { privileges, ..Self::default() }
    }

    /// What the user's own JWT says.
    pub fn permissions(&self, inbox: &Inbox) -> Result<Permissions, ClaimError> {
        let mut fields = match self.role {
            // A server refuses a scoped key's user that has any limit, even an unlimited one.
            Some(_) => json!({"subs": Value::Null, "data": Value::Null, "payload": Value::Null}),
            None => self.privileges.fields(inbox)?,
        };
        if self.role.is_some() || !self.tags.is_empty() {
            fields["tags"] = self.all_tags(inbox).into();
        }
        Ok(Permissions::unchecked(fields))
    }

    /// What a server would make of its role. One without an operator knows no roles, so the JWT has to say it all.
    pub fn permissions_under(&self, role: &Privileges, name: &str) -> Result<Permissions, ClaimError> {
        let user = json!({"name": name, "nats": {"tags": self.all_tags(&Inbox::of(name))}});
        let facts = UserFacts { user: &user, account: &Value::Null, release: Release::V2_12 };
        let mut fields = placeholders::expand(&role.template()?, &facts)
            .ok_or_else(|| ClaimError::invalid("role", "it lacks a name or a tag that its role's subjects need"))?;
        close_gaps(&mut fields);
        Ok(Permissions::unchecked(fields))
    }

    /// Servers look for a key in lower case.
    fn all_tags(&self, inbox: &Inbox) -> Vec<String> {
        let own = self.tags.iter().filter_map(|tag| tag.split_once(':'));
        let own = own.map(|(key, value)| format!("{}:{value}", key.to_lowercase()));
        own.chain(self.role.as_ref().map(|_| inbox.tag())).collect()
    }
}
