"""fp32 operands at "highest", PyTorch's default. The limit is that of six bf16 products."""

from benchmarks.gemm import fp32_row

CASES = [((8192, 4096, 4096), "nt"), ((8192, 4096, 4096), "tn"), ((1024, 1024, 1024), "nn")]
ROWS = [fp32_row(sizes, layout, "highest") for sizes, layout in CASES]
