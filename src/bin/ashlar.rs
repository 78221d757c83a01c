fn main() -> std::process::ExitCode {
    ashlar_cli::main()
}
