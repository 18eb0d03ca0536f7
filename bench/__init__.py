"""The benchmarks. Run them from the root of a checkout, as in `python -m bench.operators`."""
