"""The backends' names in vLLM's registry, and the versions of vLLM that they serve."""

import logging
from functools import partial
from importlib import import_module
from typing import Any

from packaging.specifiers import SpecifierSet

# Only the loggers below vLLM's own reach its log.
log = logging.getLogger("vllm.cute_kernels")

# The interface of a backend changes with each minor release.
VERSIONS = SpecifierSet(">=0.36,<0.37")
_MODULES = {"CUTE_KERNELS": "dense", "CUTE_KERNELS_MLA": "latent"}


def register() -> None:
    """Adds the names and chooses none. An error here would stop vLLM for all its users."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends

        add = backends.register
    except (ImportError, AttributeError):
        log.info(_refusal())
        return
    for name in _MODULES:
        if name not in backends.__members__:
            member = add(name, f"{__name__}.{name}")
            # A spawned process unpickles vLLM's config before it loads any plugin.
            member.__reduce_ex__ = partial(_pickled, name)


def __getattr__(name: str) -> type:
    """A backend's class, by its name. vLLM gives an `ImportError` as its reason to refuse one."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not VERSIONS.contains(_version(), prereleases=True):
        raise ImportError(_refusal())
    return import_module(f"{__package__}.{_MODULES[name]}").Backend


def _version() -> str:
    """A checkout that was never built calls itself "dev"."""
    version = import_module("vllm").__version__
    return version if version[:1].isdigit() else "0"


def _refusal() -> str:
    wanted = ",".join(sorted(map(str, VERSIONS), reverse=True))
    return (
        f"The attention backends of cute_kernels need vllm{wanted}, but this is vLLM "
        f"{import_module('vllm').__version__}; install such a version, or choose another backend"
    )


def _pickled(name: str, protocol: int) -> tuple[Any, ...]:
    return _member, (name,)


def _member(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]
