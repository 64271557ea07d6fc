"""Whole transformers models with our attention and with SDPA: `python -m benchmarks.models`."""

import gc
import json
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from cute_kernels.integrations.transformers import NAME, register

PEER = "sdpa"
ROUNDS = 8
# Each layer rounds to bf16 many times, and two right runs part ways at the first of them.
TOLERANCE = 0.08
ATTENTION_KERNEL = re.compile("attention|sdpa|fmha|flash|cudnn", re.IGNORECASE)

# The sizes of Llama 3.2 1B. BERT-base is its config's default.
LLAMA = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
BERT = transformers.BertConfig()

Inputs = dict[str, Tensor]
Step = Callable[[], Tensor]  # returns what the contenders must agree on


def training(model: Any, inputs: Inputs) -> Step:
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    # All of the optimizer's work, but each contender meets the same weights.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        model(**inputs, labels=labels, use_cache=False).loss.backward()
        gradient = model.model.layers[0].self_attn.q_proj.weight.grad
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    return step


def encoding(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(lambda: model(**inputs).last_hidden_state)


def prefill(model: Any, inputs: Inputs) -> Step:
    model.eval()
    return torch.inference_mode()(lambda: model(**inputs, use_cache=True, logits_to_keep=1).logits)


@dataclass(frozen=True)
class Case:
    title: str
    config: Any
    make_step: Callable[[Any, Inputs], Step]
    batch: int
    length: int
    padding: str | None = None

    @property
    def name(self) -> str:
        padding = f", {self.padding} padding" if self.padding else ""
        return f"{self.title} b{self.batch} s{self.length}{padding}"

    def model(self) -> Any:
        encoder = self.make_step is encoding
        kind: Any = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
        return kind.from_config(self.config, dtype=torch.bfloat16, attn_implementation=PEER)

    def inputs(self) -> Inputs:
        ids = torch.randint(1, self.config.vocab_size, (self.batch, self.length))
        if self.padding is None:
            return {"input_ids": ids}
        # Evenly spaced, because a small batch of random lengths may be a lucky one.
        lengths = torch.linspace(self.length // 8, self.length, self.batch).round()
        valid = (torch.arange(self.length) < lengths[:, None]).long()
        valid = valid.flip(1) if self.padding == "left" else valid
        return {"input_ids": ids * valid, "attention_mask": valid}


CASES = [
    Case("Llama 1B training", LLAMA, training, 4, 2048, "right"),
    Case("BERT-base inference", BERT, encoding, 64, 512, "right"),
    Case("Llama 1B prefill", LLAMA, prefill, 2, 8192),
    Case("Llama 1B prefill", LLAMA, prefill, 8, 2048, "left"),
]


@dataclass
class Figures:
    milliseconds: float
    peak_bytes: int
    gpu_microseconds: float
    attention_microseconds: dict[str, float]  # by kernel


@dataclass
class Result:
    name: str
    difference: float  # the norm of the two results' difference, over that of SDPA's
    figures: dict[str, Figures]


def measure(case: Case, device: str) -> Result:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = case.model(), case.inputs()
    step = case.make_step(model, inputs)

    def under(name: str, function: Callable[[Step], Any]) -> Any:
        model.set_attn_implementation(name)
        return function(step)

    difference = _difference(*(under(name, lambda step: step()) for name in (NAME, PEER)))
    times: dict[str, list[float]] = {NAME: [], PEER: []}
    for i in range(ROUNDS):
        for name in (NAME, PEER) if i % 2 else (PEER, NAME):
            times[name].append(under(name, _milliseconds))
    figures = {}
    for name, each in times.items():
        peak, kernels = under(name, _peak_bytes), under(name, kernel_times)
        attention = {key: t for key, t in kernels.items() if ATTENTION_KERNEL.search(key)}
        figures[name] = Figures(statistics.median(each), peak, sum(kernels.values()), attention)
    return Result(case.name, difference, figures)


def _difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def _milliseconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def _peak_bytes(step: Step) -> int:
    gc.collect()  # the case before
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def kernel_times(step: Step) -> dict[str, float]:
    """Microseconds on the GPU, by the name of the kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            times[event.name] += event.time_range.elapsed_us()
    return times


HEADER = (
    "| case | ours, ms | SDPA, ms | speed-up | ours, GiB | SDPA, GiB "
    "| attention, ours | attention, SDPA | difference |\n|---|" + "--:|" * 8
)


def table_row(result: Result) -> str:
    both = ours, peer = result.figures[NAME], result.figures[PEER]
    cells = [
        result.name,
        *(f"{each.milliseconds:.1f}" for each in both),
        f"{peer.milliseconds / ours.milliseconds:.2f}",
        *(f"{each.peak_bytes / 2**30:.2f}" for each in both),
        *map(_share, both),
        f"{result.difference:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def _share(figures: Figures) -> str:
    if not figures.gpu_microseconds:
        return "no profile"  # as where the driver denies it to this user
    return f"{sum(figures.attention_microseconds.values()) / figures.gpu_microseconds:.1%}"


def run(cases: list[Case], device: str, path: Path | None) -> None:
    register()
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()), HEADER, sep="\n\n")
    results = []
    for case in cases:
        results.append(measure(case, device))
        print(table_row(results[-1]), flush=True)
        if path:
            path.write_text(json.dumps({**machine, "rows": list(map(asdict, results))}, indent=1))
    if wrong := [result.name for result in results if not result.difference <= TOLERANCE]:
        raise SystemExit(f"FAILED: results differ by over {TOLERANCE:.0%} in {'; '.join(wrong)}")


def main(
    path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Save the results here.")
    ] = None,
) -> None:
    """Step time, peak memory and the attention kernels' share of the GPU's time."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    run(CASES, "cuda", path)


if __name__ == "__main__":
    typer.run(main)
