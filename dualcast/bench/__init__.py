"""Kernel benchmarks: each operator beside its reference and its peers. `dualcast bench` runs them."""
