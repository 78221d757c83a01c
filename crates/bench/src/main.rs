fn main() -> anyhow::Result<()> {
    ashlar_bench::main()
}
