"""Functions that users write: from Python to a program, and to the arguments of an op."""
