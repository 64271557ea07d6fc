"""Tensor masks as the attention kernels read them: a bit for each element, a byte for each cell."""
