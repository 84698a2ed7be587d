//! The three listeners. They translate, and decide nothing.

pub mod api;
mod listener;
pub mod ops;
pub mod resolver;

pub use listener::Listener;
