"""Decode batches, few tiles, long K."""

from benchmarks.gemm import gemm_row

ROWS = [
    *(gemm_row((m, 6144, 4096), "nt") for m in (1, 16, 64, 128, 256, 512)),
    *(gemm_row((m, 4096, 14336), "nt") for m in (16, 256)),
    gemm_row((1024, 1024, 1024), "nt"),
    gemm_row((768, 768, 32768), "tn"),  # A weight gradient.
]
