"""Attention's forward, on Ampere and on Hopper."""
