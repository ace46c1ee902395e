"""One run of the pipeline, and what is left behind when it fails."""

import shlex
import sys
import sysconfig
import traceback
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.checking import Checker
from fulgurite.checking.inputs import make_arguments
from fulgurite.dialects.text import format_module
from fulgurite.ir.errors import CheckFailed, Diagnostic, Unsupported
from fulgurite.ir_opt.watching import Watcher
from fulgurite.pipelines import run_pipeline
from fulgurite.runtime.cache import save_reproducer

_NOT_THE_USERS = (
    "<",
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib")),
)


class PipelineFailed(Diagnostic):
    """The pass `guilty`, at `position` in the pipeline, failed on the module `before`."""

    def __init__(
        self, error: Exception, position: int, guilty: ModulePass, before: ModuleOp
    ) -> None:
        if isinstance(error, Diagnostic):
            super().__init__(error.message, error.place)
        elif isinstance(error, Unsupported):
            super().__init__(f"pass '{guilty.name}' cannot compile this module: {error}")
        else:
            super().__init__(f"pass '{guilty.name}' crashed: {describe_crash(error)}")
        self.error, self.position, self.guilty, self.before = error, position, guilty, before


def describe_crash(error: Exception) -> str:
    """With the line that raised it, and the line of the user's code that led there."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    shown = own[-1:]
    if not isinstance(error, SyntaxError):  # Its message has the line.
        shown += frames[-1:]
    lines = dict.fromkeys(f"\n  at {frame.filename}:{frame.lineno}" for frame in shown)
    return f"{type(error).__name__}: {error}{''.join(lines)}"


@attrs.frozen
class Session:
    options: Namespace
    passes: Sequence[ModulePass]

    def arguments(self, module: ModuleOp) -> list[Any]:
        """Made-up inputs. This also seeds the random ops that follow."""
        gibibytes = self.options.max_memory
        max_bytes = None if gibibytes is None else gibibytes * 2**30
        torch.manual_seed(self.options.seed)
        try:
            return make_arguments(module, self.options.seed, max_bytes)
        except (RuntimeError, TypeError, Unsupported) as error:
            raise Diagnostic(f"cannot make up inputs for @main: {error}") from error

    def run(self, module: ModuleOp, watcher: Watcher) -> None:
        checker = None
        if self.options.check:
            checker = Checker(module, self.arguments(module))
        for position, step in enumerate(self.passes):
            before = module.clone()
            try:
                with watcher.watching(step, module):
                    run_pipeline(module, step)
                if checker is not None:
                    checker(step)
            except Exception as error:  # A pass can raise anything; all of it gets a reproducer.
                raise PipelineFailed(error, position, step, before) from error
        for note in checker.notes if checker and not self.options.reduce else ():
            print(f"ir-opt: note: {note}", file=sys.stderr)


def reproduce(failure: PipelineFailed, options: Namespace) -> str:
    """Save the module that the pass failed on, and say how to run it again."""
    flags = ["-p", str(failure.guilty)]
    for path in options.load:
        flags += ["--load", str(path.resolve())]
    if isinstance(failure.error, CheckFailed):
        flags.append("--check")
        if options.seed:
            flags += ["--seed", str(options.seed)]
    header = f"// RUN: ir-opt %s {shlex.join(flags)}".replace("\n", " ")
    path = save_reproducer(f"{header}\n{format_module(failure.before, locations=True)}", ".mlir")
    if path is None:
        return "  a reproducer could not be written to the temporary folder"
    return f"  reproduce with: {shlex.join(['ir-opt', str(path), *flags])}"
