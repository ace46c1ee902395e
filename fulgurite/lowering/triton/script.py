"""Python modules of kernels: those that the runtime loads, and standalone scripts."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fulgurite.ir import sizes
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.triton.plan import Launch, Plan

_PRELUDE = Path(__file__).with_name("prelude.py.in").read_text(encoding="utf-8")

_MAIN = """\
if __name__ == "__main__":
    import torch

    has_gpu = torch.cuda.is_available()
    major, minor = torch.cuda.get_device_capability() if has_gpu else (9, 0)
    for kernel, programs, warps, multiples_of_16, arguments in LAUNCHES:
        types = [type for type, _ in arguments]
        compiled = build(kernel, types, multiples_of_16, warps, 10 * major + minor)
        print("built", kernel.__name__)
        if has_gpu and programs:
            values = [
                torch.zeros(value, dtype=torch.uint8, device="cuda") if "*" in type else value
                for type, value in arguments
            ]
            compiled[programs, 1, 1](*values)
            torch.cuda.synchronize()
"""


def _kernels(launches: Iterable[Launch]) -> str:
    return "\n\n".join((_PRELUDE, *(launch.source for launch in launches)))


def source_of(plan: Plan) -> str:
    """A module with the plan's kernels."""
    return _kernels(plan.launches)


def example_arguments(plan: Plan, launch: Launch, symbols: Mapping[str, Any]) -> list[Any]:
    """A buffer is given as its size in bytes."""

    def example(passed: Any) -> Any:
        if isinstance(passed, Buffer):
            return max(sizes.evaluate(plan.lengths[passed], symbols), 0) * passed.dtype.itemsize
        return 1 if isinstance(passed, ScalarOperand) else sizes.evaluate(passed, symbols)

    values = [(x.type, example(x.passed)) for x in launch.parameters]
    return [float(value) if type == "fp64" else int(value) for type, value in values]


def example_alignment(plan: Plan, launch: Launch) -> tuple[int, ...]:
    """The parameters that are multiples of 16 in the example, if its tensors are aligned."""
    return tuple(
        index
        for index, x in enumerate(launch.parameters)
        if x.is_address and (isinstance(x.passed, Buffer) or plan.hints.hint(x.passed) % 16 == 0)
    )


def script(plans: Sequence[Plan]) -> str:
    """Compiles every kernel when it is run. With a GPU it also launches each, on zeros."""
    pairs = [(plan, launch) for plan in plans for launch in plan.launches]
    entries = [_entry(*pair, pair[0].hints, example_alignment(*pair)) for pair in pairs]
    return _script([launch for _, launch in pairs], entries)


def reproducer(plan: Plan, launch: Launch, symbols: Any, aligned: Sequence[int]) -> str:
    return _script([launch], [_entry(plan, launch, symbols, aligned)])


def _entry(plan: Plan, launch: Launch, symbols: Any, aligned: Sequence[int]) -> str:
    values = (
        f'float("{value}")' if isinstance(value, float) else value
        for value in example_arguments(plan, launch, symbols)
    )
    arguments = ", ".join(f'("{t}", {v})' for t, v in zip(launch.types, values, strict=True))
    programs = sizes.evaluate(launch.programs, symbols)
    return f"    ({launch.name}, {programs}, {launch.warps}, {list(aligned)}, [{arguments}]),\n"


def _script(launches: Sequence[Launch], entries: Sequence[str]) -> str:
    legend = "# Kernel, programs, warps, aligned arguments, arguments (for a pointer, its bytes).\n"
    return "\n\n".join((_kernels(launches), f"{legend}LAUNCHES = [\n{''.join(entries)}]\n", _MAIN))
