"""Other libraries' interfaces over this package's functions."""
