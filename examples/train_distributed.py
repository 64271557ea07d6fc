"""Train a small transformer on several ranks, and compare its losses with one process's.

    torchrun --standalone --nproc-per-node 4 -m examples.train_distributed

The ranks form a grid. Along "context" they share each sequence, with ring attention, and the
parameters, with FSDP2. Along "tensor", two wide if 4 divides the ranks, they share heads and
features. Each rank takes a GPU, or the CPU if there is none.
"""

import os
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy

import cute_kernels as ck
from cute_kernels.integrations.distributed import ring_attention, shard_sequence

VOCABULARY, BATCH, TOKENS_PER_RANK = 32, 2, 32
HEADS, KV_HEADS, DIM = 4, 2, 16
WIDTH = HEADS * DIM
STEPS = 8
TOLERANCES = {"cpu": 1e-4, "cuda": 0.02}  # for fp32 and bf16

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Transformer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v = (ck.nn.Linear(WIDTH, n * DIM) for n in (HEADS, KV_HEADS, KV_HEADS))
        self.project = ck.nn.Linear(WIDTH, WIDTH)
        self.up = ck.nn.Linear(WIDTH, 2 * WIDTH, activation="gelu")
        self.down = ck.nn.Linear(2 * WIDTH, WIDTH)
        self.predict = ck.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        q, k, v = (layer(x).unflatten(2, (-1, DIM)) for layer in (self.q, self.k, self.v))
        x = x + self.project(self.attention(q, k, v).flatten(2))
        return self.predict(x + self.down(self.up(self.norm(x))))


def new_model(attention: Attention, device: str) -> Transformer:
    torch.manual_seed(0)
    return Transformer(attention).to(device)


def train(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    """The loss at each step, on one batch."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    for _ in range(STEPS):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def train_in_parallel(mesh: DeviceMesh, tokens: Tensor, targets: Tensor) -> Tensor:
    group = mesh.get_group("context")
    model = new_model(partial(ring_attention, group=group, causal=True), mesh.device_type)
    columns = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    rows = {name: RowwiseParallel() for name in ("project", "down")}
    parallelize_module(model, mesh["tensor"], {**columns, **rows})
    fully_shard(model, mesh=mesh["context"])  # which averages the gradients, as the loss does
    losses = train(model, *(shard_sequence(x, group=group) for x in (tokens, targets)))
    dist.all_reduce(losses, group=group)
    return losses / group.size()


def make_mesh() -> DeviceMesh:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    tensor = 2 if ranks % 4 == 0 else 1
    return init_device_mesh(device, (ranks // tensor, tensor), mesh_dim_names=("context", "tensor"))


def main() -> None:
    mesh = make_mesh()
    device, length = mesh.device_type, TOKENS_PER_RANK * mesh["context"].size()
    torch.manual_seed(0)
    text = torch.randint(VOCABULARY, (BATCH, length + 1)).to(device)
    tokens, targets = text[:, :-1], text[:, 1:]
    shared = train_in_parallel(mesh, tokens, targets)
    alone = train(new_model(partial(ck.flash_attention, causal=True), device), tokens, targets)
    if dist.get_rank() == 0:
        print(f"step  shared   alone   (losses; {mesh.size(0)} x {mesh.size(1)} ranks on {device})")
        for step, losses in enumerate(zip(shared.tolist(), alone.tolist(), strict=True), start=1):
            print(f"{step:4} {losses[0]:7.4f} {losses[1]:7.4f}")
    dist.destroy_process_group()
    if not (shared - alone).abs().max() <= TOLERANCES[device]:
        sys.exit(f"The losses part by more than {TOLERANCES[device]}.")


if __name__ == "__main__":
    main()
