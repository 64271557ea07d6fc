"""Each module here is one group, under its file's name. It defines `ROWS`, a list of `Row`."""
