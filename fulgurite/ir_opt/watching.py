"""What goes to standard error while passes run: the IR between them, and their times."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects.text import format_module
from fulgurite.ir.errors import suggest
from fulgurite.runtime.timing import Phase, add_up


class Watcher:
    def __init__(self, options: Namespace | None = None, passes: Sequence[ModulePass] = ()) -> None:
        """Without options it prints nothing."""
        self._before, self._after = set[str](), set[str]()
        self._only_changes = self._reports_times = self._locations = False
        if options is None:
            return
        names = list(dict.fromkeys(step.name for step in passes))
        self._only_changes, self._reports_times = options.print_ir_after_change, options.timing
        self._locations = options.print_debuginfo
        after_all = options.print_ir_after_all or (
            self._only_changes and not options.print_ir_after
        )
        self._before = _chosen(options.print_ir_before, options.print_ir_before_all, names)
        self._after = _chosen(options.print_ir_after, after_all, names)

    @contextmanager
    def watching(self, step: ModulePass, module: ModuleOp) -> Iterator[None]:
        old = self._text(module) if self._only_changes else None
        if step.name in self._before:
            _dump("Before", step, self._text(module))
        yield
        if step.name in self._after and (new := self._text(module)) != old:
            _dump("After", step, new)

    def _text(self, module: ModuleOp) -> str:
        return format_module(module, locations=self._locations)

    def report_times(self, whole: Phase) -> None:
        if self._reports_times:
            times = add_up((part.name, part.seconds) for part in whole.parts)
            total = sum(times.values())
            for name, seconds in (*times.items(), ("total", total)):
                print(f"{seconds:9.4f} s {seconds / total:6.1%}  {name}", file=sys.stderr)


def _chosen(listed: str, everything: bool, names: Sequence[str]) -> set[str]:
    chosen = set(listed.replace(",", " ").split())
    if unknown := sorted(chosen.difference(names)):
        hint = suggest(unknown[0], names) if names else "name some passes with -p"
        raise ValueError(f"the pipeline has no pass {unknown[0]!r} to print at; {hint}")
    return set(names) if everything else chosen


def _dump(when: str, step: ModulePass, text: str) -> None:
    print(f"// -----// IR Dump {when} {step} //----- //\n{text}", file=sys.stderr)
