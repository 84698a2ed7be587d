/// It takes a tenth off the CPU of a push or a login, whose JSON is many small values.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    claimward::run()
}
