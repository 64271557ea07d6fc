"""Attention whose products take 8 bits."""
