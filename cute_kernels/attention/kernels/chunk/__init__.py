"""Attention in tiles that a group's heads share, on keys that may be paged and split."""
