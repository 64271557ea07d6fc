"""Which kernel and launch shape a product gets. Pure Python."""
