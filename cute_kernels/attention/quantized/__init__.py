"""Attention with `precision`: its op, its tiles and its launch."""
