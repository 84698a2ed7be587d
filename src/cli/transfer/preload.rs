//! Finds the `resolver_preload` entries in a nats-server configuration.

use std::iter::Peekable;

/// An account key and its JWT, as they were written, or what is wrong on that line.
pub struct Entry<'a> {
    pub line: usize,
    pub pair: Result<(&'a str, &'a str), &'static str>,
}

/// `None` if the text has no such block.
pub fn entries(text: &str) -> Option<Vec<Entry<'_>>> {
    let (mut tokens, mut found) = (Tokens { rest: text, line: 1 }.peekable(), None);
    while let Some((line, token)) = tokens.next() {
        if matches!(token, Token::Word(word) if word.eq_ignore_ascii_case("resolver_preload")) {
            read_block(&mut tokens, line, found.get_or_insert_default());
        }
    }
    found
}

fn read_block<'a>(tokens: &mut Peekable<Tokens<'a>>, start: usize, entries: &mut Vec<Entry<'a>>) {
    if tokens.next_if(|(_, token)| *token == Token::Open).is_none() {
        return entries.push(Entry { line: start, pair: Err("resolver_preload is not followed by a block") });
    }
    while let Some((line, token)) = tokens.next() {
        let key = match token {
            Token::Word(key) => key,
            Token::Close => return,
            Token::Open => break,
        };
        let pair = match tokens.next_if(|(at, token)| *at == line && matches!(token, Token::Word(_))) {
            _ if key.eq_ignore_ascii_case("include") => Err("an include is not followed; import its JWTs separately"),
            Some((_, Token::Word(jwt))) if jwt.starts_with('$') => Err("a variable is not expanded; put the JWT here"),
            Some((_, Token::Word(jwt))) => Ok((key, jwt)),
            _ => Err("expected an account key and its JWT"),
        };
        entries.push(Entry { line, pair });
    }
    entries.push(Entry { line: start, pair: Err("the resolver_preload block is not closed") });
}

#[derive(PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Open,
    Close,
}

/// Tokens with their lines. Separators are optional in this format, so they count as spaces.
struct Tokens<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Tokens<'a> {
    fn take_until(&mut self, ends: impl FnMut(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn skip(&mut self, prefix: char) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn quoted(&mut self, quote: char) -> &'a str {
        let mut escaped = false;
        let word = self.take_until(|character| {
            let ends = character == quote && !escaped;
            escaped = quote == '"' && character == '\\' && !escaped;
            ends
        });
        self.skip(quote);
        word
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = (usize, Token<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let is_separator = |character: char| character.is_whitespace() || ":=,;[]".contains(character);
        loop {
            let is_in_url = self.take_until(|character| !is_separator(character)) == ":";
            if !self.rest.starts_with('#') && (is_in_url || !self.rest.starts_with("//")) {
                break;
            }
            self.take_until(|character| character == '\n');
        }
        let line = self.line;
        let token = match self.rest.chars().next()? {
            '{' if self.skip('{') => Token::Open,
            '}' if self.skip('}') => Token::Close,
            quote @ ('"' | '\'') if self.skip(quote) => Token::Word(self.quoted(quote)),
            _ => Token::Word(self.take_until(|character| is_separator(character) || "{}".contains(character))),
        };
        Some((line, token))
    }
}
