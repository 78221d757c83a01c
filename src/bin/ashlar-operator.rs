fn main() -> std::process::ExitCode {
    ashlar_operator::main()
}
