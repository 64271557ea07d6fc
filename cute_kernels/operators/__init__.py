"""Compiled operators: a config, every kernel that it can need, and tuned choices among them."""
