"""GEMMs that fill the GPU."""

from benchmarks.gemm import gemm_row

ROWS = [
    gemm_row((2048, 2048, 2048), "nt"),
    gemm_row((4096, 4096, 4096), "nt"),
    gemm_row((8192, 8192, 8192), "nt"),
    gemm_row((8192, 6144, 4096), "nt"),
    gemm_row((8192, 28672, 4096), "nt"),
    gemm_row((8192, 4096, 14336), "nt"),
    gemm_row((8192, 4096, 6144), "nn"),  # An input gradient.
    gemm_row((6144, 4096, 8192), "tn"),  # A weight gradient.
    gemm_row((16384, 3072, 768), "nt"),
    gemm_row((64, 2048, 2048, 128), "nt"),  # Q·Kᵀ
    gemm_row((64, 2048, 128, 2048), "nn"),  # P·V
]
