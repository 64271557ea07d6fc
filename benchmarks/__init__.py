"""Our kernels timed against their peers: `python -m benchmarks --help`."""
