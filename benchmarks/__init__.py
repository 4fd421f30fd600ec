"""tqlite beside its peers and the machine's limits. Run `python -m benchmarks --help`."""
