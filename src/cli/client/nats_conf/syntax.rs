//! The syntax of nats.conf, with its includes and variables. It takes whatever a server takes, and is laxer in places.
//! The format is the server's own, and no crate was found that reads it.
//!
//! An error never quotes the file, which has passwords.

use std::{cell::Cell, path::Path};

use serde_json::{Map, Value};

use crate::{claims::text::Secret, config::shown_path};

/// Of blocks, lists, includes and variables together.
const MAX_DEPTH: usize = 64;

/// Variables and includes can multiply a small file.
const MAX_BYTES: usize = 64 * 1024 * 1024;

pub struct Sources<'a> {
    pub file: &'a dyn Fn(&Path) -> Result<Secret, String>,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

pub fn read(path: &Path, sources: &Sources) -> Result<Map<String, Value>, String> {
    read_file(path, sources, 0, &Cell::new(0))
}

fn read_file(path: &Path, sources: &Sources, depth: usize, bytes: &Cell<usize>) -> Result<Map<String, Value>, String> {
    let text = (sources.file)(path).map_err(|problem| format!("{} {problem}", shown_path(path)))?;
    let mut parser = Parser { rest: &text, scopes: Vec::new(), path, sources, depth, bytes };
    let settings = parser.spend(text.len()).and_then(|()| parser.file());
    settings.map_err(|problem| {
        let line = text[..text.len() - parser.rest.len()].matches('\n').count() + 1;
        format!("{}, line {line}: {problem}", shown_path(path))
    })
}

struct Parser<'a> {
    rest: &'a str,
    /// The blocks that are open. Each key of theirs is a variable.
    scopes: Vec<Map<String, Value>>,
    path: &'a Path,
    sources: &'a Sources<'a>,
    depth: usize,
    bytes: &'a Cell<usize>,
}

impl Parser<'_> {
    fn file(&mut self) -> Result<Map<String, Value>, String> {
        self.skip_gaps();
        // As JSON has it.
        let is_wrapped = self.eat("{");
        let settings = self.block(is_wrapped)?;
        self.skip_gaps();
        if self.rest.is_empty() { Ok(settings) } else { Err("there is more after the last }".into()) }
    }

    fn block(&mut self, ends_with_brace: bool) -> Result<Map<String, Value>, String> {
        self.scopes.push(Map::new());
        loop {
            self.skip_gaps();
            match (self.rest.is_empty(), ends_with_brace) {
                (true, true) => return Err("a } is missing".into()),
                (true, false) => break,
                (false, true) if self.eat("}") => break,
                _ => {}
            }
            let entries = self.entry()?;
            self.scopes.last_mut().ok_or("a block is not open")?.extend(entries);
        }
        Ok(self.scopes.pop().unwrap_or_default())
    }

    /// One key with its value, or all of an included file's.
    fn entry(&mut self) -> Result<Map<String, Value>, String> {
        let is_bare = !self.rest.starts_with(['"', '\'']);
        let key = match is_bare {
            true => self.take_until(|c| c.is_whitespace() || ":={}[]".contains(c)).to_owned(),
            false => self.quoted()?,
        };
        if key.is_empty() && is_bare {
            return Err("a key is missing".into());
        }
        self.rest = self.rest.trim_start();
        if !self.eat(":") && !self.eat("=") && is_bare && key.eq_ignore_ascii_case("include") {
            let name = if self.rest.starts_with(['"', '\'']) { self.quoted()? } else { self.bare()? };
            // An included file sees none of this one's variables.
            let path = self.path.parent().unwrap_or(Path::new("")).join(name.trim_start_matches('/'));
            return read_file(&path, self.sources, self.deeper()?, self.bytes);
        }
        self.rest = self.rest.trim_start();
        Ok(Map::from_iter([(key, self.value()?)]))
    }

    fn value(&mut self) -> Result<Value, String> {
        let outer = self.depth;
        self.depth = self.deeper()?;
        let value = if self.eat("{") {
            self.block(true)?.into()
        } else if self.eat("[") {
            self.list()?.into()
        } else if self.eat("(") {
            let (text, rest) = self.rest.split_once("\n)").ok_or("a ) is missing")?;
            self.rest = rest;
            format!("{text}\n").into()
        } else if self.rest.starts_with(['"', '\'']) {
            self.quoted()?.into()
        } else {
            let word = self.bare()?;
            self.meaning_of(word)?
        };
        self.depth = outer;
        Ok(value)
    }

    fn list(&mut self) -> Result<Vec<Value>, String> {
        let mut items = Vec::new();
        loop {
            self.skip_gaps();
            if self.eat("]") {
                return Ok(items);
            } else if self.rest.is_empty() {
                return Err("a ] is missing".into());
            }
            items.push(self.value()?);
        }
    }

    fn meaning_of(&mut self, word: String) -> Result<Value, String> {
        Ok(match (word.to_lowercase().as_str(), word.strip_prefix('$')) {
            ("true" | "yes" | "on", _) => true.into(),
            ("false" | "no" | "off", _) => false.into(),
            // A bcrypt hash needs no quotes.
            (_, Some(name)) if !name.starts_with("2a$") => self.variable(name)?,
            _ => word.parse::<i64>().map_or_else(|_| word.into(), Value::from),
        })
    }

    fn variable(&mut self, name: &str) -> Result<Value, String> {
        if let Some(value) = self.scopes.iter().rev().find_map(|scope| scope.get(name)).cloned() {
            return self.spend(value.to_string().len()).map(|()| value);
        }
        // It may be a password that begins with $, so only what looks like a variable's name is shown.
        let is_name = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
        let shown = if is_name { format!("the variable ${name}") } else { "a variable".to_owned() };
        let text = (self.sources.variable)(name).map(Secret::new);
        let text = text.ok_or_else(|| format!("{shown} is not defined, in the file or in the environment"))?;
        self.spend(text.len())?;
        let mut parser = Parser { rest: text.trim(), scopes: Vec::new(), ..*self };
        parser.value().map_err(|_| format!("the environment has no value that a server could read for {shown}"))
    }

    fn bare(&mut self) -> Result<String, String> {
        let word = self.escaped(|c| c.is_whitespace() || ",;]}".contains(c))?;
        if word.is_empty() { Err("a value is missing".into()) } else { Ok(word) }
    }

    fn quoted(&mut self) -> Result<String, String> {
        let (text, quote) = match self.eat("'") {
            true => (self.take_until(|c| c == '\'').to_owned(), "'"),
            false => (self.eat("\"").then(|| self.escaped(|c| c == '"')).transpose()?.unwrap_or_default(), "\""),
        };
        if self.eat(quote) { Ok(text) } else { Err(format!("a closing {quote} is missing")) }
    }

    fn escaped(&mut self, is_end: impl Fn(char) -> bool) -> Result<String, String> {
        const UNKNOWN: &str = r#"a backslash must begin one of \t, \n, \r, \", \\ and \xNN"#;
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_until(|c| c == '\\' || is_end(c)).bytes());
            if !self.eat("\\") {
                return String::from_utf8(bytes).map_err(|_| "its escapes make no UTF-8 text".into());
            }
            let (byte, length) = match self.rest.bytes().next() {
                Some(b't') => (b'\t', 1),
                Some(b'n') => (b'\n', 1),
                Some(b'r') => (b'\r', 1),
                Some(byte @ (b'"' | b'\\')) => (byte, 1),
                Some(b'x') => (self.rest.get(1..3).and_then(|hex| u8::from_str_radix(hex, 16).ok()).ok_or(UNKNOWN)?, 3),
                _ => return Err(UNKNOWN.into()),
            };
            bytes.push(byte);
            self.rest = &self.rest[length..];
        }
    }

    /// Whitespace, separators and comments.
    fn skip_gaps(&mut self) {
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',' || c == ';');
            if !self.eat("#") && !self.eat("//") {
                return;
            }
            self.take_until(|c| c == '\n' || c == '\r');
        }
    }

    fn take_until(&mut self, is_end: impl Fn(char) -> bool) -> &str {
        let (taken, rest) = self.rest.split_at(self.rest.find(is_end).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn eat(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn deeper(&self) -> Result<usize, String> {
        let problem = || format!("blocks, lists or includes are nested more than {MAX_DEPTH} deep");
        Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH).ok_or_else(problem)
    }

    fn spend(&self, bytes: usize) -> Result<(), String> {
        self.bytes.set(self.bytes.get() + bytes);
        if self.bytes.get() > MAX_BYTES {
            Err("with its includes and variables it is over 64 MiB".into())
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parsed(text: &str) -> Result<Value, String> {
        let file = |path: &Path| match path.to_str() {
            Some("etc/main.conf") => Ok(Secret::new(text.to_owned())),
            Some("etc/sub/part.conf") => Ok(Secret::new("part: 1\ninclude more.conf".to_owned())),
            Some("etc/sub/more.conf") => Ok(Secret::new("more: 2".to_owned())),
            _ => Err("cannot be read".to_owned()),
        };
        let variable = |name: &str| match name {
            "QUOTED" => Some("\"a b\"".to_owned()),
            "LOOP" => Some("$LOOP".to_owned()),
            _ => None,
        };
        read(Path::new("etc/main.conf"), &Sources { file: &file, variable: &variable }).map(Value::from)
    }

    #[test]
    fn it_reads_each_way_of_writing_a_value() {
        for (text, expected) in [
            ("a: b # c\r\nd = 'e\\' // f\rg \"h\\t\\x41\\\"\"", json!({"a": "b", "d": "e\\", "g": "h\tA\""})),
            (
                "{\"a\": [1, -2\n x.*, ], 'b': {c: on; d: No}}",
                json!({"a": [1, -2, "x.*"], "b": {"c": true, "d": false}}),
            ),
            ("url: nats://h:1#x, p: $2a$10$x/y.z", json!({"url": "nats://h:1#x", "p": "$2a$10$x/y.z"})),
            (
                "V: 1, a { V: [2], b: $V }, c: $V, d: \"$V\"",
                json!({"V": 1, "a": {"V": [2], "b": [2]}, "c": 1, "d": "$V"}),
            ),
            ("a: $QUOTED", json!({"a": "a b"})),
            ("a { include 'sub/part.conf'; b: $more }", json!({"a": {"part": 1, "more": 2, "b": 2}})),
            ("a: 1\na: 2\nb (\nx)y\n)\n", json!({"a": 2, "b": "\nx)y\n"})),
        ] {
            assert_eq!(parsed(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_fault_is_told_by_its_line_and_never_quotes_the_file() {
        let doubling: String = (0..40).map(|n| format!("v{}: [$v{n}, $v{n}]\n", n + 1)).collect();
        for (text, expected) in [
            ("\na { password: hunter2", "line 2: a } is missing"),
            ("password: \"hunter2", "closing \" is missing"),
            ("password: $hunter2", "a variable is not defined"),
            ("password: $APP_PASSWORD", "$APP_PASSWORD is not defined"),
            ("password: hunter2\\q", "backslash"),
            ("a: $LOOP", "for the variable $LOOP"),
            ("include main.conf", "nested more than 64"),
            ("include other.conf", "cannot be read"),
            ("a: }", "a value is missing"),
            ("}", "a key is missing"),
            (&format!("a: {}", "[".repeat(100)), "nested more than 64"),
            (&format!("v0: \"{}\"\n{doubling}", "x".repeat(1 << 16)), "over 64 MiB"),
        ] {
            let error = parsed(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
