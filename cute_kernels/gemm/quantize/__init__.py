"""From floats to 8-bit values and scales, and the small passes over such values."""
