//! A 200 is true for every field of an account's claims, for open connections too.

mod bench;
mod table;

mod editing;
mod fields;
mod mappings;
mod open_connections;
mod warnings;
