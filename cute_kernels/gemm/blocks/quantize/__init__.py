"""The quantizer, on which `quantize` and the cache's append are both built."""
