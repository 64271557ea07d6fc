"""The parts of one tile product: operands in, tensor cores, results out.

GEMM and attention kernels are both built from these, and each brings its own loop.
"""
