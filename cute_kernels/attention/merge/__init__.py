"""Attention over the union of several sets of keys, from the attention over each."""
