"""Training in fp8, from 16-bit tensors."""
