"""What the operators share: their list of kernels, the check of the GPU, and tuning."""

import functools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, count
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_kernels.operators import fields, tuning, tuning_file
from cute_kernels.runtime import compiler, overrides, plans
from cute_kernels.runtime.compiler import Build, KernelConfig
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.invariance import MODE
from cute_kernels.runtime.resources import Resources

log = logging.getLogger(__name__)

Config = TypeVar("Config")


def is_traced(tensor: Tensor) -> bool:
    """Then there may be no GPU to ask, no address to check and no data to time on."""
    return is_dynamo_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter)


def without_autocast(beside: Tensor) -> torch.autocast:
    """Like torch's, a call with `out` is not autocast."""
    return torch.autocast("cpu" if beside.is_cpu else "cuda", enabled=False)


class Operator(ABC, Generic[Config]):
    """A function that takes only what its config describes, and so has all its kernels built."""

    kind: ClassVar[str]

    def __init__(self, config: Config, gpu: Gpu, tune: bool = False) -> None:
        self.config, self.tune, self._gpu = config, tune, gpu
        self._overrides: dict[Any, overrides.TileOverride | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has found out, whose classes are private."""
        return {name: vars(self)[name] for name in ("config", "_gpu", "tune")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Operator.__init__(self, state["config"], state["_gpu"], state["tune"])

    @abstractmethod
    def _run(self, out: Tensor | None, *inputs: Any) -> Any:
        """The call itself, on checked inputs."""

    @abstractmethod
    def _probe(self, dry_run: overrides.DryRun) -> None:
        """Makes calls on meta tensors that, between them, ask for every kernel."""

    @abstractmethod
    def _sizes(self, *inputs: Any) -> dict[str, int]: ...

    @abstractmethod
    def _describe(self, choice: Any) -> dict[str, Any]:
        """A candidate of `steering.pick`, by the fields that the tuning file keeps."""

    @property
    def target(self) -> str:
        return self._gpu.target

    @functools.cached_property
    def kernels(self) -> tuple[KernelConfig, ...]:
        """All that a call can launch, at any sizes and on a card with any number of SMs."""
        dry_run = overrides.DryRun(self._gpu)

        def probe() -> None:
            with dry_run.active():
                self._probe(dry_run)

        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes
            thread.submit(probe).result()
        return tuple(dry_run.kernels)

    @property
    def ptx(self) -> Mapping[str, str]:
        """Each kernel's PTX, by its name."""
        return {name: built.ptx for name, built in self._builds.items()}

    @property
    def resources(self) -> Mapping[str, Resources]:
        """Each kernel's registers, shared memory and spills, by its name."""
        return {name: built.resources for name, built in self._builds.items()}

    @functools.cached_property
    def _builds(self) -> dict[str, Build]:
        builds: dict[str, Build] = {}
        for kernel in self.kernels:
            names = chain([kernel.name], (f"{kernel.name}#{i}" for i in count(2)))
            builds[next(x for x in names if x not in builds)] = compiler.build(kernel, self.target)
        return builds

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config}, target={self.target!r}, tune={self.tune})"

    def _launch(self, out: Tensor | None, *inputs: Any) -> Any:
        if is_traced(inputs[0]):
            return self._run(out, *inputs)
        device = inputs[0].device
        gpu = plans.gpu_for(device)
        if gpu is None:
            return self._run(out, *inputs)
        self._check_gpu(gpu, device)
        dry_run = overrides.DRY_RUN.get()
        has_no_times = dry_run and dry_run.of_user_code
        if not self.tune or has_no_times or MODE.is_on:
            return self._run(out, *inputs)
        return overrides.overridden(self._override(inputs), self._run, out, *inputs)

    def _check_gpu(self, gpu: Gpu, device: torch.device) -> None:
        own = self._gpu
        if (gpu.target, gpu.arch, gpu.smem_limit) != (own.target, own.arch, own.smem_limit):
            found, wanted = (
                f"{x.target} (sm{x.arch} kernels, {x.smem_limit // 1024} KiB)" for x in (gpu, own)
            )
            raise ValueError(f"{device} is {found}, but the operator's target is {wanted}")

    def _override(self, inputs: tuple[Any, ...]) -> overrides.TileOverride | None:
        sizes = {name: tuning.size_class(size) for name, size in self._sizes(*inputs).items()}
        key = inputs[0].device, *sizes.values()
        if key not in self._overrides:
            with torch.cuda.device_of(inputs[0]):
                choice = self._tuned(sizes, inputs)
            self._overrides[key] = None if choice is None else self._preferring(choice)
        return self._overrides[key]

    def _tuned(self, sizes: dict[str, int], inputs: tuple[Any, ...]) -> Any:
        """The stored choice, timed first if there is none. None if there is nothing to choose."""
        config: Any = self.config
        key = {
            "card": tuning.card(),
            "operator": self.kind,
            "config": fields.to_json(replace(config, backward=False)),
            "sizes": sizes,
        }
        entry = tuning_file.find(key)
        if entry is None:
            with tuning.aside(inputs[0]), without_autocast(inputs[0]):
                choices = tuning.shortlist(map(self._stored_form, self._candidates(inputs)))
                if len(choices) < 2:
                    return None
                times = tuning.times(self._run, list(map(self._preferring, choices)), inputs)
            best = min(range(len(times)), key=times.__getitem__)
            figures = {"best": round(times[best], 2), "rule": round(times[0], 2)}
            entry = tuning_file.add(key, {"choice": choices[best], "microseconds": figures})
            log.info("tuned %s at %s: %s µs", self.kind, sizes, figures)
        return entry.get("choice")

    def _candidates(self, inputs: tuple[Any, ...]) -> list[Any]:
        """The rule's choice for these inputs, then all the others. No kernel is launched."""
        found: list[Any] = []

        def note(rule: Any, candidates: Iterable[Any]) -> Any:
            found.extend(dict.fromkeys([rule, *candidates]))
            return rule

        gpu = plans.gpu_for(inputs[0].device)
        assert gpu is not None
        with (overrides.DRY_RUN.get() or overrides.DryRun(gpu)).active():
            overrides.overridden(note, self._run, None, *inputs)
        return found

    def _stored_form(self, choice: Any) -> dict[str, Any]:
        return json.loads(json.dumps(self._describe(choice)))

    def _preferring(self, stored: Any) -> overrides.TileOverride:
        def override(rule: Any, candidates: Iterable[Any]) -> Any:
            for choice in chain([rule], candidates):
                if tuning.matches(stored, self._stored_form(choice)):
                    return choice
            log.info("the tuned choice %s is not on offer; the rule chooses", stored)
            return rule

        return override
