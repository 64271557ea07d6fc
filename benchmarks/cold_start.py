"""A small Llama's first step, on an empty cache and a full one: `python -m benchmarks.cold_start`.

The clock starts once torch and transformers are imported and the model is on the GPU. So it counts
the DSL's import, which the first call of a kernel pays. Each run is a process of its own.
"""

import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import transformers
import typer

import cute_kernels as ck
from cute_kernels.integrations.transformers import NAME, register
from cute_kernels.runtime import cache, pool

LLAMA = transformers.LlamaConfig(
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
)
LENGTHS = (700, 610, 450, 233)
NEW_TOKENS = 8


class Timeline(logging.Handler):
    """The package's messages, each with the seconds since the start."""

    def __init__(self) -> None:
        super().__init__()
        self.start = time.time()
        self.events: list[tuple[float, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.events.append((record.created - self.start, self.format(record)))

    def mark(self, text: str) -> None:
        self.events.append((time.time() - self.start, text))


def make_model(config: Any, device: str) -> Any:
    register()
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=NAME
        )
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old) is torch.nn.Linear:
                new = ck.nn.Linear(old.in_features, old.out_features, bias=False, device="meta")
                new.weight = old.weight
                setattr(parent, name, new)
    return model


def run_case(config: Any, lengths: tuple[int, ...], device: str) -> list[tuple[float, str]]:
    """A padded training step, and then generation from the same rows. The last event is its end."""
    torch.manual_seed(0)
    model = make_model(config, device)
    ids = torch.randint(3, config.vocab_size, (len(lengths), max(lengths)), device=device)
    valid = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    timeline, logger = Timeline(), logging.getLogger("cute_kernels")
    logger.addHandler(timeline)
    level = logger.level
    logger.setLevel(logging.DEBUG)

    labels = ids.masked_fill(valid == 0, -100)
    loss = model.train()(input_ids=ids, attention_mask=valid, labels=labels, use_cache=False).loss
    timeline.mark(f"forward done, with a loss of {loss.item():.4f}")
    loss.backward()
    optimizer.step()
    timeline.mark("backward done")
    lengths_wanted = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = model.eval().generate(
        ids, attention_mask=valid.flip(1), do_sample=False, pad_token_id=0, **lengths_wanted
    )
    timeline.mark(f"generation done, ending in {tokens[:, -1].tolist()}")

    logger.removeHandler(timeline)
    logger.setLevel(level)
    return timeline.events


def in_new_process(folder: Path, device: str) -> list[tuple[float, str]]:
    path = folder / "events.json"
    command = [sys.executable, "-m", "benchmarks.cold_start", "--device", device, "--once", path]
    variables = os.environ | {cache.FOLDER_VARIABLE: str(folder / "cache")}
    subprocess.run(list(map(str, command)), env=variables, check=True)
    return json.loads(path.read_text())


def report(title: str, events: list[tuple[float, str]], everything: bool) -> str:
    compiles = [text for _, text in events if text.startswith("compiled")]
    waits = [text for _, text in events if text.startswith("waited")]
    lines = [f"{title}: {events[-1][0]:.1f} s, {len(waits)} waits, {len(compiles)} compiles"]
    lines += [f"{at:7.2f}  {text}" for at, text in events if everything or text not in compiles]
    return "\n".join(lines)


def main(
    compiles: Annotated[bool, typer.Option("--compiles", help="List every compile too.")] = False,
    device: Annotated[str, typer.Option(hidden=True)] = "cuda",
    once: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Both times, their ratio, and when each wait for a compile ended."""
    if once:
        once.write_text(json.dumps(run_case(LLAMA, LENGTHS, device)))
        return
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    with TemporaryDirectory() as folder:
        times = []
        for title in "Empty cache", "Full cache":
            events = in_new_process(Path(folder), device)
            print(report(title, events, compiles), end="\n\n", flush=True)
            times.append(events[-1][0])
    print(f"Ratio: {times[0] / times[1]:.2f}, with {pool.workers()} workers")


if __name__ == "__main__":
    typer.run(main)
