//! The client commands, run as a person or a script would.

mod accounts;
mod apply;
mod calling;
mod clusters;
mod connect;
mod documents;
mod explain;
mod logins;
mod roles;
mod shell;
mod users;
