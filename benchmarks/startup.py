"""Seconds from an uncompiled GPT-2 to the end of its first step, with cold caches and warm ones.

Each start is a new process. The compiler's import counts, and one eager step's time does not.
`changed_err` is the distance from eager in a third process, whose model has the same shapes and
another attention scale: a cache that trusts too much gives the old gradients.
"""

import argparse
import compileall
import importlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

# Not those of `compilers`, which imports Fulgurite before the clock starts.
COMPILERS = {
    "inductor": torch.compile,
    "fulgurite": lambda x: importlib.import_module("fulgurite").lower(x).run_passes("default"),
}


def start(compiler: str, layers: int, is_scaled: bool) -> tuple[float, float]:
    """The seconds, and the relative error of the gradients."""
    torch.manual_seed(0)
    options = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    options |= {"vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    sizes = {"n_embd": 128, "n_layer": layers, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **options, scale_attn_weights=is_scaled))
    ids = torch.randint(2048, (2, 64))

    def step(compile: Any) -> tuple[float, torch.Tensor]:
        model.zero_grad()
        began = time.perf_counter()
        compile(model)(input_ids=ids, labels=ids).loss.backward()
        seconds = time.perf_counter() - began
        return seconds, torch.cat([x.grad.flatten() for x in model.parameters()])

    _, (eager_seconds, expected) = (step(lambda x: x) for _ in range(2))
    seconds, actual = step(COMPILERS[compiler])
    return seconds - eager_seconds, float((actual - expected).norm() / expected.norm())


def in_new_process(*arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(start, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="*", type=int, default=[4, 40])
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    options = parser.parse_args()
    # Pip has done so for Inductor, but not for an editable install.
    compileall.compile_dir(Path(__file__).parents[1] / "fulgurite", quiet=1)
    print("layers compiler    cold_s  warm_s  grad_err changed_err")
    for layers in options.depths:
        for compiler in options.compilers:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
                os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, FULGURITE_CACHE_DIR=cache)
                starts = (in_new_process(compiler, layers, x) for x in (True, True, False))
                (cold, _), (warm, error), (_, changed) = starts
            row = f"{layers:6} {compiler:10} {cold:7.2f} {warm:7.2f} {error:9.1e} {changed:11.1e}"
            print(row, flush=True)


if __name__ == "__main__":
    main()
