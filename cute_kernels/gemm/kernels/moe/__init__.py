"""The passes around the products of a mixture of experts."""
