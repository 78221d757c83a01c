fn main() -> std::process::ExitCode {
    ashlar_agent::main(&ashlar_engines::drivers())
}
