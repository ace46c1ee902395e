"""Times a Llama's forward and backward with tensor parallelism, under several compilers.

    torchrun --nproc-per-node=2 -m benchmarks.tensor_parallel

The plan `tensor` has column and row parallel layers and `loss_parallel`; `sequence` adds sequence
parallel norms. The compilers take turns in five rounds. All figures are those of rank 0.

first_s      the first step, compilation included
step_ms      the median of the rounds
saved_mib    what autograd saves, without parameters
collectives  how many a step starts
grad_error   the relative distance from the first compiler's gradients
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from benchmarks.compare import ROUNDS
from benchmarks.compilers import compile_with
from benchmarks.step import MIB, saved_bytes, seconds
from examples.tensor_parallel import Llama, Sizes, parallelize

# The proportions of Llama 3's layers.
SIZES = Sizes(4096, width=512, hidden=1792, head_width=64, layers=4, batch=4, length=128)
COLUMNS = ("first_s", "step_ms", "saved_mib", "collectives", "grad_error")


class Step:
    def __init__(self, sizes: Sizes, mesh: DeviceMesh, plan: str, compiler: str) -> None:
        torch.manual_seed(0)
        with torch.device(mesh.device_type):
            model = parallelize(Llama(sizes), mesh, sequence_parallel=plan == "sequence")
            self._batch = [
                torch.randint(sizes.vocabulary, (sizes.batch, sizes.length)) for _ in "xy"
            ]
        self.weights, self._model = list(model.parameters()), compile_with(compiler, model)

    def __call__(self) -> None:
        for weight in self.weights:
            weight.grad = None
        with loss_parallel():
            self._model(*self._batch).backward()

    def gradients(self) -> torch.Tensor:
        grads = (weight.grad for weight in self.weights)
        return torch.cat(
            [(x.full_tensor() if isinstance(x, DTensor) else x).flatten() for x in grads]
        )

    def collectives(self) -> int:
        with torch.profiler.profile() as profile:
            self()
        return sum(event.name.startswith("c10d::") for event in profile.events())


def measure(sizes: Sizes, mesh: DeviceMesh, plan: str, compilers: list[str]) -> None:
    torch.compiler.reset()
    device, steps = mesh.device_type, [Step(sizes, mesh, plan, name) for name in compilers]
    firsts = [seconds(step, 1, device) for step in steps]
    # The first round warms up.
    _, *rounds = ([seconds(step, 2, device) for step in steps] for _ in range(1 + ROUNDS))
    wanted = steps[0].gradients()
    for name, step, first, *times in zip(compilers, steps, firsts, *rounds, strict=True):
        error = (step.gradients() - wanted).norm() / wanted.norm()
        saved = saved_bytes(step, step.weights) / MIB
        row = first, 1000 * statistics.median(times), saved, step.collectives(), error
        if dist.get_rank() == 0:
            print(f"{plan:10}{name:16}", *(f"{x:11.4g}" for x in row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--compilers", default="eager,inductor,fulgurite,fulgurite@0.8")
    parser.add_argument("--plans", nargs="+", choices=("tensor", "sequence"))
    parser.add_argument("--layers", type=int, default=SIZES.layers)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    warnings.simplefilter("ignore")
    dist.init_process_group({"cpu": "gloo", "cuda": "nccl"}[options.device])
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    sizes = dataclasses.replace(SIZES, layers=options.layers)
    if dist.get_rank() == 0:
        print(" " * 26, *(f"{name:>11}" for name in COLUMNS))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FULGURITE_CACHE_DIR"):
            os.environ[variable] = cache
        for plan in options.plans or ("tensor", "sequence"):
            measure(sizes, mesh, plan, options.compilers.split(","))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
