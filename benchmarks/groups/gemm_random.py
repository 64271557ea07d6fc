"""Shapes that nobody chose, to test the cost model."""

from benchmarks.gemm import cublas_row, random_shapes

ROWS = [cublas_row(sizes, layout) for sizes, layout in random_shapes(seed=0, count=200)]
