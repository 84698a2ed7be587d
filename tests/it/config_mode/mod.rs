//! What is particular to servers without an operator. The callout's own stories run in both modes.

mod accounts;
mod first_run;
mod import;
mod reload;
mod wiring;
