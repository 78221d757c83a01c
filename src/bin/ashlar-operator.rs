/// With the C library's allocator, a third of the operator's time goes to it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    ashlar_operator::main()
}
