"""Tiny products in great numbers, on both sides of the size up to which a warp takes a tile."""

from benchmarks.gemm import cublas_row

ROWS = [
    cublas_row((65536, 16, 16, 16), "nn"),
    cublas_row((16384, 32, 32, 32), "nn"),
    cublas_row((16384, 16, 16, 256), "nt"),
    cublas_row((8192, 32, 128, 32), "nn"),
    cublas_row((8192, 48, 48, 48), "tn"),
    cublas_row((8192, 64, 64, 64), "nt"),
]
