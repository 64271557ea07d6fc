"""fp32 operands under `torch.set_float32_matmul_precision("high")`, on both sides."""

from benchmarks.gemm import fp32_row

ROWS = [fp32_row((8192, 4096, 4096), layout, "high") for layout in ("nt", "nn", "tn")]
