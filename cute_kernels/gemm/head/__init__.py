"""`linear_cross_entropy`: its ops, and the products that they run chunk by chunk."""
