"""Which kernels and tiles a call gets. Lists run from best to worst; the first that fits wins."""
