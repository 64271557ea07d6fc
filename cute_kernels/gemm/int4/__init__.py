"""Weights of 4 bits with a scale and a zero point for each group, and `linear` on them."""
