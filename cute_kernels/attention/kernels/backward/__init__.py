"""Attention's backward, on Ampere and on Hopper."""
