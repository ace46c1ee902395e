"""From options to an exit status. Nothing is written unless everything succeeds."""

import inspect
import io
import json
import re
import sys
import textwrap
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from xdsl.passes import ModulePass

from fulgurite.dialects.text import MAX_CHARACTERS, parse_module
from fulgurite.ir.errors import Diagnostic, Location
from fulgurite.ir_opt import expectations
from fulgurite.ir_opt.emit import emit
from fulgurite.ir_opt.reduce import reduce
from fulgurite.ir_opt.session import PipelineFailed, Session, describe_crash, reproduce
from fulgurite.ir_opt.watching import Watcher
from fulgurite.pipelines import parse_pipeline, registry, stock
from fulgurite.pipelines.syntax import describe_options
from fulgurite.runtime.timing import timed

_SEPARATOR = "// -----\n"


def run(options: Namespace) -> int:
    try:
        _load(options.load)
        if options.list_passes:
            output = _list_passes()
        else:
            with torch.random.fork_rng(devices=[]):
                output = _process_file(options, parse_pipeline(options.passes))
        if output is None:
            return 1
        _write(options.output, output)
    except (Diagnostic, ValueError, OSError) as error:
        _report(error, options)
        return 1
    return 0


def _load(paths: Sequence[Path]) -> None:
    registry.load_installed()
    for path in paths:
        if not path.is_file():
            raise ValueError(f"cannot load {path}: there is no such file")
        if path.suffix != ".py":
            raise ValueError(f"cannot load {path}: --load takes a Python file, named *.py")
        try:
            registry.load_file(path)
        except Exception as error:  # The user's code can raise anything.
            raise Diagnostic(f"cannot load {path}: {describe_crash(error)}") from error


def _report(error: Exception, options: Namespace) -> None:
    if options.traceback:
        traceback.print_exception(error)
    has_place = isinstance(error, Diagnostic) and error.place
    print(error if has_place else f"ir-opt: error: {error}", file=sys.stderr)


def _list_passes() -> str:
    lines = []
    for name, kind in sorted(registry.all_passes().items()):
        summary = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
        lines += [
            f"{name:<20} {summary}",
            *(f"{'':<23}{option}" for option in describe_options(kind)),
        ]
    lines += [
        "",
        "xDSL's passes:",
        textwrap.fill(" ".join(stock.names()), 100, break_on_hyphens=False),
    ]
    return "\n".join(map(str.rstrip, lines)) + "\n"


def _read(file: str, name: str) -> str:
    try:
        with open(file, "rb") if file != "-" else nullcontext(sys.stdin.buffer) as stream:
            data = stream.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise Diagnostic(f"cannot read {name}: {_why(error)}") from error
    if len(data) > MAX_CHARACTERS:
        limit = MAX_CHARACTERS >> 20
        raise Diagnostic(f"the file is over the limit of {limit} MiB", Location(name, 1, 1))
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        place = Location(name, data.count(b"\n", 0, error.start) + 1, 1)
        raise Diagnostic(f"this is not UTF-8 text: {error.reason}", place) from None


def _write(file: str, output: str) -> None:
    if file == "-":
        sys.stdout.write(output)
        return
    try:
        Path(file).write_text(output, encoding="utf-8")
    except FileNotFoundError as error:
        raise Diagnostic(f"cannot write {file}: there is no folder {Path(file).parent}") from error
    except OSError as error:
        raise Diagnostic(f"cannot write {file}: {_why(error)}") from error


def _why(error: OSError) -> str:
    return error.strerror.lower() if error.strerror else str(error)


def _split(text: str) -> Iterator[tuple[str, int]]:
    """Each part, with the line at which it starts."""
    line = 1
    for part in re.split(r"(?m)^[ \t]*// -----[ \t]*$", text):
        yield part, line
        line += part.count("\n")


def _process_file(options: Namespace, passes: Sequence[ModulePass]) -> str | None:
    """The output, or None if errors have been reported."""
    name = "<stdin>" if options.file == "-" else options.file
    watcher, text = Watcher(options, passes), _read(options.file, name)
    outputs, failed = [], False
    with timed("ir-opt") as whole:
        for part, line in _split(text) if options.split_input_file else [(text, 1)]:
            error, start = None, Location(name, line, 1)
            try:
                outputs.append(_process(part, start, Session(options, passes), watcher))
            except Diagnostic as caught:
                error = caught
            if options.verify_diagnostics:
                problems = expectations.compare(part, start, error)
            else:
                problems = [error] if error else []
            for problem in problems:
                _report(problem, options)
                if isinstance(problem, PipelineFailed):
                    print(reproduce(problem, options), file=sys.stderr)
            failed = failed or bool(problems)
    watcher.report_times(whole)
    return None if failed else _SEPARATOR.join(outputs)


def _process(text: str, start: Location, session: Session, watcher: Watcher) -> str:
    with timed("parse"):
        module = parse_module(text, start.file, first_line=start.line)
    if session.options.reduce:
        module = reduce(module, session)
    else:
        session.run(module, watcher)
    with timed("output"):
        return emit(module, session)
