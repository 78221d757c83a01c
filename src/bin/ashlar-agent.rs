fn main() -> std::process::ExitCode {
    ashlar_agent::main_with(ashlar_engines::DRIVERS, ashlar_engines::RESTORERS)
}
