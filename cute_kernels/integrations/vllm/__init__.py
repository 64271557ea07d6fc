"""Attention backends for vLLM, which calls `register` in each of its processes.

`layer` and `startup` need no vLLM. The other modules are imported only once a backend is chosen.
"""

from cute_kernels.integrations.vllm.plugin import register

__all__ = ["register"]
