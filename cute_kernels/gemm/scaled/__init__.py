"""`scaled_matmul`: products of 8-bit operands with scales and zero points."""
