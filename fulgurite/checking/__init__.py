"""Runs a module after every pass, and names the first pass that changes its results."""

import warnings
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import torch_internals as internals
from fulgurite.checking import blame
from fulgurite.checking.inputs import make_arguments
from fulgurite.checking.running import GRADIENT, Outcome, Runner, with_same_samples
from fulgurite.checking.tolerance import Tolerance, measure, tolerated, worst_element
from fulgurite.dialects import fusion
from fulgurite.dialects.text import format_module
from fulgurite.ir import functions
from fulgurite.ir.binding import added_parameters
from fulgurite.ir.errors import CheckFailed, Diagnostic
from fulgurite.ir.op import Op, location_of, source_line
from fulgurite.ir.remarks import remark, remarks_by
from fulgurite.pipelines import name_of
from fulgurite.runtime.timing import timed


class Checker:
    """Runs `module` now, and again when called after a pass: `run_pipeline(m, p, Checker(m))`.

    It works on copies of `arguments`. Without any, it makes some from the types.
    """

    @timed("check")
    def __init__(self, module: ModuleOp, arguments: Sequence[Any] | None = None) -> None:
        self._module = module
        self._arguments = list(make_arguments(module) if arguments is None else arguments)
        self._given, self._run = len(self._arguments), Runner(module, self._arguments)
        # How far each pass that `changes_values` has moved them. These are remarks too.
        self.notes: list[str] = []
        self._start_from(module)

    def _start_from(self, module: ModuleOp) -> None:
        self._previous, self._text = module.clone(), format_module(module)
        first = with_same_samples(module)
        # Rounding cannot be varied inside a kernel.
        for kernel in fusion.kernels(first):
            kernel.op.attributes.pop(fusion.TARGET, None)
        self._expected = run_or_explain(self._run, first)
        self._tolerance = Tolerance(
            self._expected.values, lambda mode: self._run(first, mode).values
        )
        if error := self._expected.backward_error:
            warnings.warn(f"gradients go unchecked, since backward fails: {error}", stacklevel=3)
        values = self._expected.values.items()
        if blank := [name for name, x in values if x.numel() and x.isnan().all()]:
            warnings.warn(f"{blank[0]} is all NaN, so the check says little about it", stacklevel=3)

    @timed("check")
    def __call__(self, after: ModulePass) -> None:
        """Raises `CheckFailed` unless the module still computes what it did at first.

        After a pass that `changes_values`, all but those has to be the same. They are then the
        ones to keep.
        """
        if (text := format_module(self._module)) == self._text:
            return
        self._take_added_parameters()
        try:
            outcome = self._run(with_same_samples(self._module))
            if outcome.backward_error and not self._expected.backward_error:
                raise outcome.backward_error
        except Exception as error:  # Kernels, the user's among them, raise classes of every kind.
            changed = blame.changed_ops(self._previous, self._module)
            raise _failure(after, f"made the module fail: {_summary(error)}", changed) from error
        is_lossy = getattr(after, "changes_values", False)
        with internals.on_real_tensors():
            if difference := self._difference(outcome, in_values=not is_lossy):
                found = blame.suspects(self._previous, self._module, self._run)
                raise _failure(after, f"changed {difference}", found)
            if is_lossy:
                self._report(name_of(after), outcome)
        if is_lossy:
            self._start_from(self._module)
        else:
            self._previous, self._text = self._module.clone(), text

    def _take_added_parameters(self) -> None:
        """The stage before gets them too, and leaves them unused."""
        if not (added := added_parameters()[len(self._arguments) - self._given :]):
            return
        old, new = (functions.lookup(stage, "main") for stage in (self._previous, self._module))
        for arg in new.args[len(old.args) :]:
            old.body.block.insert_arg(arg.type, arg.index).name_hint = arg.name_hint
        old.update_function_type()
        old.arg_attrs, self._arguments = new.arg_attrs, [*self._arguments, *added]
        self._run = Runner(self._previous, self._arguments)
        self._start_from(self._previous)

    def _report(self, name: str, outcome: Outcome) -> None:
        """Name the result that has moved the furthest, and the gradient."""
        errors = {key: measure(x, outcome.values[key]) for key, x in self._expected.values.items()}
        moved = (x for x in errors.items() if x[1].worst > tolerated(outcome.values[x[0]].dtype))
        ranked = sorted(moved, key=lambda item: item[1].typical)
        furthest = {key.startswith(GRADIENT): (key, error) for key, error in ranked}
        messages = [
            f"moved {key} by a relative error of {error.typical:.2g} on average "
            f"and {error.worst:.2g} at worst"
            for _, (key, error) in sorted(furthest.items())
        ]
        for message in messages or ["moved no result and no gradient beyond rounding"]:
            self.notes.append(f"pass '{name}' {message}")
            with remarks_by(name):
                remark(functions.lookup(self._module, "main"), message)

    def _difference(self, outcome: Outcome, *, in_values: bool) -> str | None:
        expected = self._expected
        for name in expected.traits | outcome.traits:
            old, new = (run.traits.get(name, "nothing") for run in (expected, outcome))
            if old != new:
                return f"{name} from {old} to {new}"
        for name, old in expected.values.items():
            if (new := outcome.values.get(name)) is None:
                return f"{name} to nothing"
            if in_values and not self._tolerance.explains(name, error := measure(old, new)):
                allowed = self._tolerance.allowed(name)
                return (
                    f"{name}: {worst_element(old, new)}\n"
                    f"  the relative error is {error.worst:.2g} at worst and {error.typical:.2g} "
                    f"on average; rounding explains {allowed.worst:.2g} and {allowed.typical:.2g}"
                )
        return None


def run_or_explain(run: Runner, module: ModuleOp) -> Outcome:
    try:
        return run(module)
    except Diagnostic:
        raise
    except Exception as error:  # PyTorch's kernels raise classes of every kind.
        place = location_of(functions.lookup(module, "main"))
        raise Diagnostic(f"@main fails on these inputs: {_summary(error)}", place) from error


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _failure(guilty: ModulePass, effect: str, suspects: Sequence[Op]) -> CheckFailed:
    lines = list(dict.fromkeys(f"\n  look at {op.name}, from {source_line(op)}" for op in suspects))
    place = location_of(suspects[0]) if suspects else None
    return CheckFailed(f"pass '{name_of(guilty)}' {effect}{''.join(lines[:3])}", place)
