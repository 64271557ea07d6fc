"""What is traced: the GEMM's kernels, their parts, and the configs they are compiled for."""
