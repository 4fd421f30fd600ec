"""tqlite beside its peers and the machine's limits. Run `benchmarks/run --help`."""
