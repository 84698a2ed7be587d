fn main() -> std::process::ExitCode {
    claimward::run()
}
