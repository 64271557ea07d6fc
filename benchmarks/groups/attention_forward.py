"""Attention forward, full and causal."""

from benchmarks.attention import SHAPES, forward_row

ROWS = [forward_row(shape) for shape in SHAPES]
