"""A modelled engine, a virtual clock and clients for them: for the demo, `plan` and benchmarks."""
