"""`moe`: its ops, and the steps that they run."""
