"""Real clusters on one machine, for the tests and the benchmarks."""
