"""Device code that knows no algorithm: instructions, shared memory, barriers, index arithmetic."""
