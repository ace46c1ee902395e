"""Fine-tunes DistilGPT2 on a short text twice, in eager and with the whole step compiled."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fulgurite


class Trainer:
    def __init__(self, model: torch.nn.Module, *, compiles: bool) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        self.step = fulgurite.lower(self.learn).run_passes("default") if compiles else self.learn
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def learn(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def timed_step(self, batch: torch.Tensor) -> str:
        start = time.perf_counter()
        self.losses.append(self.step(batch).item())
        self.seconds.append(time.perf_counter() - start)
        return f"{self.losses[-1]:10.4f} {1000 * self.seconds[-1]:7.0f} ms"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("fulgurites.txt"))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.0, help="above 0, the runs draw apart")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 2:
        parser.error("--steps, --batch and --length must be at least 2")
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    return options


def main() -> None:
    options = parse_options()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length")
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), options.dropout)
    # On a GPU, Transformers would otherwise swap some layers for kernels that it downloads.
    model = AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False, **dropout)
    model = model.to(device)

    compiled = Trainer(copy.deepcopy(model), compiles=True)
    eager = Trainer(model, compiles=False)

    torch.manual_seed(0)
    windows = tokens.unfold(0, options.length, 1)
    print(f"Training on {device}. The first step compiles.")
    print(f"step {'eager loss':>10} {'time':>10} {'fulgurite':>10} {'time':>10}")
    for step in tqdm(range(1, options.steps + 1), leave=False, disable=None):
        batch = windows[torch.randint(len(windows), (options.batch,))].to(device)
        tqdm.write(f"{step:4} {eager.timed_step(batch)} {compiled.timed_step(batch)}")

    before, after = (1000 * statistics.median(run.seconds[1:]) for run in (eager, compiled))
    gap = max(abs(a - b) for a, b in zip(eager.losses, compiled.losses, strict=True))
    print(f"Median step: eager {before:.0f} ms, fulgurite {after:.0f} ms ({before / after:.2f}x)")
    print(f"Largest gap between the losses: {gap:.1e}\n\n{compiled.step.explain()}")


if __name__ == "__main__":
    main()
