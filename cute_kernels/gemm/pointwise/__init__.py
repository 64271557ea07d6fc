"""An activation and its derivative as kernels of their own, for training."""
