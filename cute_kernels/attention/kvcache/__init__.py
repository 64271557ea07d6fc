"""Attention over a cache that the caller keeps, and appending to it."""
