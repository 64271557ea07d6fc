"""Attention of a few queries over many keys, split along the keys."""
