"""`cute-kernels compile`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cute_kernels.operators import build
from cute_kernels.operators.api import Config, operator_for, target_gpu
from cute_kernels.operators.attention import AttentionConfig
from cute_kernels.operators.gemm import GemmConfig
from cute_kernels.runtime import cache, pool

KINDS = {"gemm": GemmConfig, "attention": AttentionConfig}

Files = Annotated[
    list[Path] | None,
    typer.Argument(help="JSON files, each a list of configs.", exists=True, dir_okay=False),
]
Gemms = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELDS", help="A GemmConfig, as in 'b_layout=column_major'."),
]
Attentions = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELDS", help="An AttentionConfig, as in 'heads=8 dim=64 causal=true'."),
]
Targets = Annotated[list[str] | None, typer.Option(help="Such as sm_90. By default this GPU.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Processes. By default one for each core.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what is missing; compile nothing.")]


def compile(
    files: Files = None,
    gemm: Gemms = None,
    attention: Attentions = None,
    target: Targets = None,
    jobs: Jobs = None,
    dry_run: DryRun = False,
) -> None:
    """Fill the kernel cache for some configs. With --target, no GPU is needed. Options repeat."""
    try:
        configs = [config for file in files or () for config in _read(file)]
        for kind, texts in ("gemm", gemm), ("attention", attention):
            configs += [_config(kind, _parse(text)) for text in texts or ()]
        if not configs:
            raise ValueError("there is no config; give a file, --gemm or --attention")
        gpus = [target_gpu(name) for name in target] if target else [target_gpu(None)]
        jobs = jobs or pool.workers()
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    ops = [operator_for(config, gpu) for gpu in gpus for config in configs]
    needed = list(dict.fromkeys((kernel, op.target) for op in ops for kernel in op.kernels))
    missing = build.missing(needed)
    if dry_run:
        for kernel, name in missing:
            print(name, kernel.name)
    else:
        try:
            build.fill_or_raise(needed, jobs)
        except OSError as error:
            raise SystemExit(str(error)) from None
    done = f"{len(missing)} {'to compile' if dry_run else 'compiled'}"
    print(f"{len(needed)} kernels: {done}, {len(needed) - len(missing)} found in {cache.folder()}")


def _read(file: Path) -> list[Config]:
    try:
        entries = json.loads(file.read_bytes())
        if not isinstance(entries, list) or not all(isinstance(x, dict) for x in entries):
            raise ValueError("it must hold a list of objects")
        return [_config(entry.pop("operator", None), entry) for entry in entries]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def _config(kind: Any, values: dict[str, Any]) -> Config:
    if kind not in list(KINDS):
        raise ValueError(f'"operator" is {kind!r}; it must be "gemm" or "attention"')
    return KINDS[kind](**values)


def _parse(text: str) -> dict[str, Any]:
    values = {}
    for word in text.split():
        name, equals, value = word.partition("=")
        if not equals or name in values:
            raise ValueError(f"cannot read {word!r}; give each field once, as name=value")
        values[name] = _value(value)
    return values


def _value(text: str) -> Any:
    """As in JSON, but a string needs no quotes."""
    try:
        return json.loads(text)
    except ValueError:
        return text
