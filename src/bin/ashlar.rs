/// With the C library's allocator, a third of the time of `ashlar check` goes to it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    ashlar_cli::main()
}
