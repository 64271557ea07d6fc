"""Graphs and events on a simulated clock, to run the timing code without a GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from cute_kernels.runtime import timing


class SimulatedGpu:
    """Time passes only through `launch`. A graph that captured none takes one whole replay."""

    def __init__(self, monkeypatch, l2_bytes=1):
        self.now = 0.0
        self.launched = []
        self._captured = None
        properties = SimpleNamespace(L2_cache_size=l2_bytes, total_memory=2**30)
        replacements = {
            "is_available": lambda: True,
            "get_device_name": lambda: "Simulated GPU",
            "get_device_properties": lambda device: properties,
            "current_device": lambda: 0,
            "memory_reserved": lambda: 0,
            "synchronize": lambda: None,
            "CUDAGraph": self._graph,
            "stream": nullcontext,
            "Event": self._event,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 1)  # it would ask the GPU
        monkeypatch.setattr(timing, "_capture_stream", lambda device: None)

    def launch(self, microseconds, label=None):
        if self._captured is None:
            self.now += microseconds
            self.launched.append(label)
        else:
            self._captured.append((microseconds, label))

    def _graph(self):
        kernels = []
        return SimpleNamespace(
            capture_begin=lambda: setattr(self, "_captured", kernels),
            capture_end=lambda: setattr(self, "_captured", None),
            replay=lambda: [self.launch(*k) for k in kernels or [(timing.REPLAY_US, None)]],
        )

    def _event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) / 1000
        return event
