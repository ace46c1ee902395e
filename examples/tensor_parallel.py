"""Trains a small Llama with tensor parallelism, in eager and compiled, and compares the two.

torchrun --nproc-per-node=2 examples/tensor_parallel.py
torchrun --nproc-per-node=4 examples/tensor_parallel.py   # With FSDP2 across two such pairs.
"""

import argparse
import dataclasses
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import fulgurite


@dataclasses.dataclass(frozen=True)
class Sizes:
    vocabulary: int = 256
    width: int = 64
    hidden: int = 176
    head_width: int = 16
    key_heads: int = 2
    layers: int = 2
    batch: int = 4
    length: int = 32


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_width, keys = sizes.head_width, sizes.key_heads * sizes.head_width
        self.q, self.k, self.v, self.out = (
            nn.Linear(sizes.width, width, bias=False)
            for width in (sizes.width, keys, keys, sizes.width)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Each rank has its own share of the heads.
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(sizes.width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(sizes.width), Attention(sizes)
        self.mlp_norm, self.mlp = nn.RMSNorm(sizes.width), FeedForward(sizes)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        speeds = 10_000 ** -(torch.arange(0, sizes.head_width, 2) / sizes.head_width)
        angles = torch.arange(sizes.length).outer(speeds)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x, length = self.embedding(tokens), tokens.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def parallelize(model: Llama, mesh: DeviceMesh, *, sequence_parallel: bool = True) -> Llama:
    """Between layers, a rank has its part of each sequence, or else a copy of all of it."""
    between = Shard(1) if sequence_parallel else Replicate()
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=(between, None, None), desired_input_layouts=(Replicate(), None, None)
        ),
        "blocks.*.mlp": PrepareModuleInput(
            input_layouts=between, desired_input_layouts=Replicate()
        ),
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(output_layouts=between),
        "blocks.*.mlp.gate": ColwiseParallel(),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=between),
        # The logits stay sharded by class, for `loss_parallel`.
        "head": ColwiseParallel(input_layouts=between, use_local_output=False),
    }
    if sequence_parallel:
        plan |= {"blocks.*.*_norm": SequenceParallel(), "norm": SequenceParallel()}
    parallelize_module(model, mesh, plan)
    return model


def build(sizes: Sizes, mesh: DeviceMesh) -> Llama:
    torch.manual_seed(0)
    model = parallelize(Llama(sizes).to(mesh.device_type), mesh["tensor"])
    if mesh["data"].size() > 1:
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh["data"])
    return model


def batches(sizes: Sizes, mesh: DeviceMesh, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of consecutive numbers. Ranks that share the layers share the batch."""
    generator = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    for _ in range(steps):
        starts = torch.randint(sizes.vocabulary, (sizes.batch, 1), generator=generator)
        runs = (starts + torch.arange(sizes.length + 1)).to(mesh.device_type) % sizes.vocabulary
        yield runs[:, :-1].contiguous(), runs[:, 1:].contiguous()


def trainer(model: nn.Module) -> Callable[[Tensor, Tensor], tuple[float, list[Tensor]]]:
    """Its step gives the loss, and this rank's part of each gradient."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(tokens: Tensor, labels: Tensor) -> tuple[float, list[Tensor]]:
        optimizer.zero_grad()
        with loss_parallel():
            loss = model(tokens, labels)
            loss.backward()
        optimizer.step()
        return loss.item(), [weight.grad.to_local() for weight in model.parameters()]

    return step


def mesh_on(device: str) -> DeviceMesh:
    shape = dist.get_world_size() // 2, 2
    return init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))


def compare(steps: int, mesh: DeviceMesh) -> fulgurite.Program:
    sizes = Sizes()
    program = fulgurite.lower(build(sizes, mesh)).run_passes("default")
    eager, compiled = trainer(build(sizes, mesh)), trainer(program)
    for number, batch in enumerate(batches(sizes, mesh, steps), 1):
        expected, actual = eager(*batch), compiled(*batch)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
        if dist.get_rank() == 0:
            print(f"step {number:2}: loss {actual[0]:.5f}, in eager {expected[0]:.5f}")
    return program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) % 2:
        parser.error("start it with torchrun, on an even number of ranks")
    dist.init_process_group({"cpu": "gloo", "cuda": "nccl"}[options.device])
    program = compare(options.steps, mesh_on(options.device))
    if dist.get_rank() == 0:
        print(program.explain())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
