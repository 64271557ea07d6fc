"""What is traced: attention's kernels, their policies, and the configs they are compiled for."""
