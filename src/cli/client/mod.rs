//! To be written.

#[derive(clap::Subcommand)]
pub enum Command {}

pub async fn run(command: Command) -> Result<(), super::Error> {
    match command {}
}
