"""Rows that are no multiple of 16 bytes. Any repacking counts in the time."""

from benchmarks.gemm import cublas_row

ROWS = [
    cublas_row((4096, 50257, 768), "nt"),  # GPT-2's output layer.
    cublas_row((4097, 4095, 4093), "nt"),
]
