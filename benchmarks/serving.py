"""transformers' `generate_batch` with our attention and with SDPA: `python -m benchmarks.serving`.

Each keeps transformers' defaults for it, so ours runs in CUDA graphs and SDPA does not. The clock
runs from the first request's arrival to the last token, which leaves out a session's start and end.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy
import torch
import transformers
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

from cute_kernels.integrations.transformers import NAME, register

PEER = "sdpa"
ROUNDS = 2  # after one that compiles kernels and captures graphs
# Random weights give near ties, which two right runs may round apart. In bf16 there are many more.
DTYPE, LEAST_EQUAL = torch.float16, 0.9
# cuDNN would plan anew for every step, because the number of keys changes.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PAGE = 256  # transformers' default

# Four of Llama 3.2 1B's 16 layers.
LLAMA = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)


@dataclass(frozen=True)
class Load:
    config: Any
    requests: int
    shortest: int
    longest: int
    new_tokens: int
    step_tokens: int

    @property
    def lengths(self) -> list[int]:
        return [round(x) for x in numpy.geomspace(self.shortest, self.longest, self.requests)]

    @property
    def name(self) -> str:
        prompts = f"{self.requests} prompts of {self.shortest} to {self.longest} tokens"
        return f"{prompts}, {sum(self.lengths)} in all, and {self.new_tokens} new tokens each"

    def prompts(self) -> list[list[int]]:
        """They differ in every call, so that no round finds a prefix in the cache."""
        return [torch.randint(self.config.vocab_size, (n,)).tolist() for n in self.lengths]

    def options(self) -> Any:
        """Room for all requests, and the margin that the scheduler keeps free."""
        pages = sum((n + self.new_tokens) // PAGE + 2 for n in self.lengths)
        options = transformers.ContinuousBatchingConfig(
            num_blocks=pages * 5 // 4 + 1, max_batch_tokens=self.step_tokens
        )
        options.auto_switch_to_flash = False
        return options


LOAD = Load(LLAMA, requests=32, shortest=32, longest=4096, new_tokens=64, step_tokens=2048)

Texts = list[list[int]]


@dataclass
class Result:
    name: str
    new_tokens: int
    seconds: dict[str, float]  # of the fastest round
    equal: float  # the share of tokens, among those that follow the same text in both runs
    equal_texts: float


def serve(model: Any, name: str, load: Load, rounds: list[Texts]) -> tuple[float, Texts]:
    # Where this switch is missing, only the prefix keeps FlashAttention from replacing SDPA.
    can_stay = name == NAME or hasattr(
        transformers.ContinuousBatchingConfig, "auto_switch_to_flash"
    )
    model.set_attn_implementation(name if can_stay else f"paged|{name}")
    greedy = transformers.GenerationConfig(
        max_new_tokens=load.new_tokens, do_sample=False, eos_token_id=-1
    )
    times, texts = [], []
    for prompts in rounds:
        done = model.generate_batch(prompts, greedy, load.options(), persistent_manager=True)
        errors = {x.error for x in done.values() if x.error is not None}
        if errors or len(done) != len(prompts):
            raise SystemExit(f"FAILED: {name} did not finish every request. {' '.join(errors)}")
        start = min(x.created_time for x in done.values())
        times.append(max(x.lifespan[1] for x in done.values()) - start)
        texts += [x.generated_tokens for x in done.values()]
    model.destroy_cached_continuous_batching_manager()
    return min(times[1:]), texts


def agreement(ours: Texts, peer: Texts) -> tuple[float, float]:
    """A request counts up to its first difference, after which the two continue other texts."""
    equal = parted = 0
    for one, other in zip(ours, peer, strict=True):
        same = [a == b for a, b in zip(one, other, strict=True)]
        equal += [*same, False].index(False)
        parted += not all(same)
    return equal / (equal + parted), 1 - parted / len(ours)


def measure(load: Load, device: str) -> Result:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(load.config, dtype=DTYPE)
    rounds = [load.prompts() for _ in range(1 + ROUNDS)]
    seconds, texts = {}, {}
    with sdpa_kernel(BACKENDS):
        for name in NAME, PEER:
            seconds[name], texts[name] = serve(model, name, load, rounds)
    new_tokens = load.requests * load.new_tokens
    return Result(load.name, new_tokens, seconds, *agreement(texts[NAME], texts[PEER]))


HEADER = (
    "| load | ours, new tokens/s | SDPA, new tokens/s | speed-up | equal tokens | equal texts |\n"
    "|---|" + "--:|" * 5
)


def table_row(result: Result) -> str:
    ours, peer = (result.new_tokens / result.seconds[name] for name in (NAME, PEER))
    speeds = f"{ours:.0f} | {peer:.0f} | {ours / peer:.2f}"
    return f"| {result.name} | {speeds} | {result.equal:.1%} | {result.equal_texts:.0%} |"


def run(load: Load, device: str, path: Path | None) -> None:
    register()
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    result = measure(load, device)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), HEADER, sep="\n\n")
    print(table_row(result))
    if path:
        path.write_text(json.dumps({**machine, **asdict(result)}, indent=1))
    if result.equal < LEAST_EQUAL:
        raise SystemExit(f"FAILED: under {LEAST_EQUAL:.0%} of the tokens are equal")


def main(
    path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Save the results here.")
    ] = None,
) -> None:
    """New tokens per second on a mixed load, and the share of them that SDPA chooses too."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    run(LOAD, "cuda", path)


if __name__ == "__main__":
    typer.run(main)
