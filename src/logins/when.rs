//! A rule's `when`: a CEL expression over `claims` and `client`, with a bound on its cost.

use std::{
    collections::HashMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cel::{
    Context, Deadline, Env, ExecutionError, IdedExpr, RuntimeOptions,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapExpr, StructExpr, operators},
};
use hashlink::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::identity::ClientFacts;
use crate::claims::{
    ConnectionType,
    text::{quote, scrub},
};

const MAX_BYTES: usize = 1024;
const MAX_DEPTH: u16 = 24;
const MAX_ITERATIONS: u64 = 10_000;

/// For all expressions of one token.
const MAX_TIME: Duration = Duration::from_millis(250);
const FAILS: &str = "fails";
const CACHED: usize = 4096;

/// The parser recurses before it checks the depth, and would overflow a runtime's thread.
const PARSER_STACK_BYTES: usize = 64 * 1024 * 1024;

const CLIENT_FIELDS: [&str; 2] = ["address", "connection_type"];
const TYPE_NAMES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

pub(super) struct Expressions {
    env: Arc<Env>,
    parsed: Mutex<LruCache<String, Arc<IdedExpr>>>,
}

/// Evaluates expressions for one token. It costs nothing until the first.
pub(super) struct Evaluation<'a> {
    expressions: &'a Expressions,
    claims: &'a Value,
    client: &'a ClientFacts,
    converted: Option<cel::Value>,
    time_left: Duration,
}

impl Expressions {
    pub fn new() -> Self {
        let mut env = Env::stdlib();
        env.add_extension(cel::extensions::network).expect("the network functions are declared once");
        env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
        Self { env: env.into(), parsed: Mutex::new(LruCache::new(CACHED)) }
    }

    pub fn evaluation<'a>(&'a self, claims: &'a Value, client: &'a ClientFacts) -> Evaluation<'a> {
        Evaluation { expressions: self, claims, client, converted: None, time_left: MAX_TIME }
    }

    /// Refuses what could never give true or false, or could cost too much. Says whether it asks for more than a
    /// stranger's claims.
    pub fn check(&self, source: &str, stranger: &Value) -> Result<bool, String> {
        let expression = self.parse(source)?;
        let references = expression.references();
        let is_known = |name: &&str| matches!(*name, "claims" | "client") || TYPE_NAMES.contains(name);
        if let Some(name) = references.variables().into_iter().find(|name| !is_known(name)) {
            return Err(format!("has the unknown name {}; there are claims and client", quote(name)));
        }
        let mut asks_for_more = references.has_variable("claims");
        let mut with_audiences = stranger.clone();
        with_audiences["aud"] = json!([stranger["aud"]]);
        for connection_type in
            [ConnectionType::Standard, ConnectionType::Websocket, ConnectionType::Mqtt, ConnectionType::Leafnode]
        {
            let client = ClientFacts { address: Some("192.0.2.1".into()), connection_type: Some(connection_type) };
            self.evaluation(&json!({}), &client).holds(source)?;
            for claims in [stranger, &with_audiences] {
                match self.evaluation(claims, &client).holds(source) {
                    // Another token's claims may be of the type that it needs. This one would be denied.
                    Err(problem) if problem.starts_with(FAILS) => {}
                    holds => asks_for_more &= !holds?,
                }
            }
        }
        Ok(asks_for_more)
    }

    fn parse(&self, source: &str) -> Result<Arc<IdedExpr>, String> {
        if let Some(parsed) = self.parsed.lock().get(source) {
            return Ok(parsed.clone());
        } else if source.len() > MAX_BYTES {
            return Err(format!("may have {MAX_BYTES} bytes"));
        }
        let parse = || {
            let parsed =
                self.env.parser().max_recursion_depth(MAX_DEPTH).parse(source).map_err(|failed| {
                    match failed.errors.first() {
                        Some(error) => format!("is not CEL at {}:{}: {}", error.pos.0, error.pos.1, scrub(&error.msg)),
                        None => "is not CEL".to_owned(),
                    }
                })?;
            self.check_part(&parsed, 0).map(|()| Arc::new(parsed))
        };
        let parsed = thread::scope(|scope| {
            let parser = thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
            parser
                .map_err(|error| format!("could not be parsed: {error}"))?
                .join()
                .map_err(|_| "could not be parsed")?
        })?;
        self.parsed.lock().insert(source.to_owned(), parsed.clone());
        Ok(parsed)
    }

    fn check_part(&self, part: &IdedExpr, depth: u16) -> Result<(), String> {
        match &part.expr {
            _ if depth > MAX_DEPTH => return Err("is nested too deeply".into()),
            Expr::Select(select)
                if select.operand.expr == Expr::Ident("client".into())
                    && !CLIENT_FIELDS.contains(&select.field.as_str()) =>
            {
                return Err(format!(
                    "has the unknown field {}; client has {}",
                    quote(&select.field),
                    CLIENT_FIELDS.join(" and ")
                ));
            }
            Expr::Call(call) if call.func_name == "matches" => {
                let pattern = call.args.last().filter(|pattern| matches!(pattern.expr, Expr::Literal(_)));
                let probe = CallExpr {
                    target: None,
                    args: vec![
                        text_literal(),
                        pattern.ok_or("must give matches() a pattern that is written out")?.clone(),
                    ],
                    ..call.clone()
                };
                let outcome = Context::with_env(self.env.clone()).resolve(&IdedExpr { id: 0, expr: Expr::Call(probe) });
                outcome.map_err(|_| "has a pattern that is no regular expression, or is too large")?;
            }
            Expr::Call(call)
                if call.func_name.starts_with(char::is_alphabetic) && self.env.function(&call.func_name).is_none() =>
            {
                return Err(format!("has the unknown function {}", quote(&call.func_name)));
            }
            // Each such loop could double the size of a value.
            Expr::Comprehension(each) if each.iter_range.references().has_function(operators::ADD) => {
                return Err("may not loop over what +, map() or filter() has made".into());
            }
            _ => {}
        }
        parts_of(&part.expr).into_iter().try_for_each(|part| self.check_part(part, depth + 1))
    }
}

impl Evaluation<'_> {
    /// One that needs a claim which the token lacks does not hold, as with `match`.
    pub fn holds(&mut self, source: &str) -> Result<bool, String> {
        let expression = self.expressions.parse(source)?;
        let deadline = Deadline::after(self.time_left);
        let claims = self.converted.get_or_insert_with(|| value(self.claims));
        let mut client = json!({"connection_type": self.client.connection_type});
        self.client.address.iter().for_each(|address| client["address"] = address.as_str().into());
        let mut context = Context::with_env(self.expressions.env.clone());
        context.add_variable_from_value("claims", claims.clone());
        context.add_variable_from_value("client", value(&client));
        context.set_interrupt(&deadline);
        let outcome =
            if self.time_left.is_zero() { Err(ExecutionError::Interrupted) } else { context.resolve(&expression) };
        self.time_left = deadline.instant().saturating_duration_since(Instant::now());
        match outcome {
            Ok(cel::Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err("gives neither true nor false".into()),
            Err(ExecutionError::NoSuchKey(_)) => Ok(false),
            Err(error) => Err(format!("{FAILS}: {}", scrub(&error.to_string()))),
        }
    }
}

/// Whole numbers become `int`, as people write them in an expression.
fn value(json: &Value) -> cel::Value {
    match json {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap_or(f64::NAN).into(), Into::into),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(value).collect::<Vec<_>>().into(),
        Value::Object(members) => {
            members.iter().map(|(name, member)| (name.clone(), value(member))).collect::<HashMap<_, _>>().into()
        }
    }
}

fn text_literal() -> IdedExpr {
    IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::String(String::new().into())) }
}

fn parts_of(expression: &Expr) -> Vec<&IdedExpr> {
    match expression {
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Comprehension(each) => {
            vec![&each.iter_range, &each.accu_init, &each.loop_cond, &each.loop_step, &each.result]
        }
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Select(select) => vec![&select.operand],
        Expr::Map(MapExpr { entries }) | Expr::Struct(StructExpr { entries, .. }) => {
            let parts = entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            parts.collect()
        }
        Expr::Unspecified | Expr::Ident(_) | Expr::Literal(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(source: &str, claims: &Value) -> Result<bool, String> {
        let client = ClientFacts { address: Some("10.1.2.3".into()), connection_type: Some(ConnectionType::Mqtt) };
        let expressions = Expressions::new();
        expressions.check(source, &json!({})).and_then(|_| expressions.evaluation(claims, &client).holds(source))
    }

    #[test]
    fn an_expression_sees_the_claims_and_the_client() {
        let claims = json!({"groups": ["ops", "dev"], "level": 3, "email": "a@acme.example", "org": {"plan": "gold"}});
        for (source, expected) in [
            ("'ops' in claims.groups && claims.level + 1 > 3", true),
            ("claims.groups.exists(g, g.startsWith('de')) && claims.org.plan == 'gold'", true),
            ("claims.email.matches('@acme[.]example$') && type(claims.level) == int", true),
            ("size(claims.groups.filter(g, g != 'ops')) == 1", true),
            ("cidr('10.0.0.0/8').containsIP(client.address) && client.connection_type == 'MQTT'", true),
            ("cidr('192.168.0.0/16').containsIP(client.address)", false),
            ("claims.missing != 'x'", false),
            ("!has(claims.missing)", true),
            (&format!("claims.level{} > 0", " + 1".repeat(usize::from(MAX_DEPTH) - 2)), true),
            (&format!("{} || true", ["claims.level == 1"; 40].join(" || ")), true),
        ] {
            assert_eq!(holds(source, &claims), Ok(expected), "{source}");
        }
    }

    #[test]
    fn what_is_faulty_or_could_cost_too_much_is_refused() {
        let claims = json!({"many": Vec::from_iter(0..200), "level": 3});
        for (source, expected) in [
            ("claims.level >", "is not CEL at 1:"),
            ("claim.level > 1", "unknown name \"claim\""),
            ("client.ip == ''", "unknown field \"ip\""),
            ("claims.email.endswith('a')", "unknown function \"endswith\""),
            ("claims.email.matches('(')", "no regular expression"),
            ("claims.email.matches(claims.pattern)", "written out"),
            ("client.address", "neither true nor false"),
            ("claims.level.startsWith('a')", "fails"),
            ("[claims.a].map(x, x + x).map(x, x + x) == []", "may not loop"),
            ("[claims.a + claims.a].all(x, true)", "may not loop"),
            ("claims.many.all(a, claims.many.all(b, true))", "fails"),
            (&format!("{}true{}", "(".repeat(500), ")".repeat(500)), "is not CEL"),
            (&format!("1{} > 0", "+1".repeat(500)), ""),
            (&format!("claims{}", ".a".repeat(500)), ""),
            (&format!("{}true", "true && ".repeat(200)), "1024 bytes"),
        ] {
            let problem = holds(source, &claims).unwrap_err();
            assert!(problem.contains(expected), "{source}: {problem}");
        }
    }
}
