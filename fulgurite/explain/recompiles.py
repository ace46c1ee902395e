"""Dynamo's account of a failed guard, in the user's own names and lines."""

import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import CodeType
from typing import Any

import attrs
import torch

from fulgurite.explain.locations import is_ours
from fulgurite.ir.errors import Location
from fulgurite.torch_internals.compiled import only_calls_the_model

_TORCH = PurePath(torch.__file__).parent
_COMPILE_ID = re.compile(r"(\d+)/\d+\S*: ")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
# Dynamo cuts the start off this path.
_COMMENTED_PLACE = re.compile(r"# ([^#]+):(\d+) in \S+")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_(\d+)")

# From Dynamo's paths to what the user would write.
_SPELLINGS = (
    (r"\bG\['__import_\w+'\]\.", ""),
    (r"\b[LG]\['(\w+)'\]", r"\1"),
    (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
    (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
    (r"\.size\(\)\[", ".shape["),
    (r"___as_tensor\((.+?)\)\.item\(\)", r"\1"),
)
# The first that matches the whole guard says it. Each guard held for the earlier compilation.
_SENTENCES = (
    (
        r"tensor '(.+)' size mismatch at index (\d+)\. expected (\w+), actual (\w+).*",
        r"\1.shape[\2] changed from \3 to \4",
    ),
    (
        r"tensor '(.+)' stride mismatch at index (\d+)\. expected (\w+), actual (\w+).*",
        r"\1.stride(\2) changed from \3 to \4",
    ),
    (
        r"tensor '(.+)' rank mismatch\. expected (\d+), actual (\d+).*",
        r"\1.ndim changed from \2 to \3",
    ),
    (r"tensor '(.+)' requires_grad mismatch.*=0.*", r"\1 now requires grad"),
    (r"tensor '(.+)' requires_grad mismatch.*=1.*", r"\1 no longer requires grad"),
    (
        r"tensor '(.+)' dispatch key set mismatch.*Set\((\w+).*Set\(\2\b.*",
        r"\1 is dispatched differently, such as under autocast or inference mode",
    ),
    (
        r"tensor '(.+)' dispatch key set mismatch.*Set\((\w+).*Set\((\w+).*",
        r"\1 moved from \2 to \3",
    ),
    (r"expected type of '(.+)' to be a tensor.*", r"\1 is no longer a tensor"),
    (r"GLOBAL_STATE changed: (.+)", r"PyTorch's global state changed: \1"),
    (r"___check_type_id\((.+), \d+\), type=<class '(.+)'>", r"\1 is no longer of type \2"),
    (r"___check_type_id\((.+), \d+\).*", r"the type of \1 changed"),
    (r"___check_obj_id\((.+), \d+\).*", r"\1 is another object"),
    (r"Duplicate tensors? found.*", "one tensor or object is now passed in two places"),
    (r"KeyError on (.+)", r"\1 is no longer there"),
    (r"not (\S+)\._\w*hooks", r"a hook was added to \1"),
    (r"(\S+) (?:==|is) (\S+|'.*')", r"\1 is no longer \2"),
    (r"(.+)", r"this no longer holds: \1"),
)
_ARGUMENT_COUNT = re.compile(
    r"len\((kw)?args\) == \d+|not (kw)?args|(kw)?args|.*\bkwargs\b.*keys.*"
)


@attrs.frozen
class Recompile:
    function: str
    # The line that depends on what changed, or else the function's first.
    place: Location | None
    cause: str

    def __str__(self) -> str:
        return f"{self.place or '<no source line>'}: {self.function}: {self.cause}"


def describe_recompiles(
    model: Callable[..., Any], failures: Iterable[tuple[CodeType, str]]
) -> tuple[Recompile, ...]:
    found: list[Recompile] = []
    last_frame = None
    for code, text in failures:
        numbered = _COMPILE_ID.match(text)
        frame, text = (numbered[1], text[numbered.end() :]) if numbered else (None, text)
        recompile = _describe(model, code, text)
        # Around a graph break, both our call of the model and the model itself report one change.
        if found[-1:] != [recompile] or frame == last_frame:
            found.append(recompile)
            last_frame = frame
    return tuple(found)


def _describe(model: Callable[..., Any], code: CodeType, text: str) -> Recompile:
    guard, _, comment = text.partition("\n")[0].partition("  #")
    guard = guard.strip()
    for pattern, spelling in _SPELLINGS:
        guard = re.sub(pattern, spelling, guard)
    called = getattr(model, "forward", model)
    name = code.co_qualname
    is_entry = is_ours(code.co_filename) or only_calls_the_model(code)
    if is_entry or code is getattr(called, "__code__", None):
        # Past decorators, whose names and lines are not the model's.
        code = getattr(inspect.unwrap(called), "__code__", code)
        name = getattr(called, "__qualname__", type(called).__name__)
    if resumed := _RESUMED.search(name):
        name = f"{resumed[1]}, after its graph break at line {resumed[2]}"
    if is_entry and _ARGUMENT_COUNT.fullmatch(guard):
        cause = "it was called with another set of arguments"
    else:
        cause = _sentence(_in_own_names(guard, model, code) if is_entry else guard)
    return Recompile(name.rpartition("<locals>.")[2], _place(code, comment, text), cause)


def _in_own_names(guard: str, model: Callable[..., Any], code: CodeType) -> str:
    """A Program calls its model as `function(*args, **kwargs)`, and Dynamo uses those names."""
    called = getattr(model, "forward", model)
    is_python = not is_ours(code.co_filename)
    parameters = inspect.signature(called).parameters.values() if is_python else ()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)

    def rename(match: re.Match[str]) -> str:
        if match["keyword"]:
            return match["keyword"]
        if match["cell"] and int(match["cell"]) < len(code.co_freevars):
            return code.co_freevars[int(match["cell"])]
        if match["position"] is None:
            return "self" if isinstance(model, torch.nn.Module) else code.co_name
        if (index := int(match["position"])) < len(named):
            return named[index]
        return f"{rest}[{index - len(named)}]" if rest else f"argument{index}"

    return re.sub(
        r"(?<![\w.])(?:args\[(?P<position>\d+)\]|kwargs\['(?P<keyword>\w+)'\]"
        r"|function\.__closure__\[(?P<cell>\d+)\]\.cell_contents|(?:function|fn)(?=[.\[]))",
        rename,
        guard,
    )


def _sentence(guard: str) -> str:
    # Dynamo has the C++ names of dtypes.
    if dtypes := re.fullmatch(
        r"tensor '(.+)' dtype mismatch\. expected (\w+), actual (\w+).*", guard
    ):
        old, new = (getattr(torch, name.lower(), name) for name in dtypes.groups()[1:])
        return f"{dtypes[1]}.dtype changed from {old} to {new}"
    for pattern, sentence in _SENTENCES:
        if match := re.fullmatch(pattern, guard):
            return match.expand(sentence)
    return "Dynamo gave no reason"


def _place(code: CodeType, comment: str, text: str) -> Location | None:
    places = [Location(code.co_filename, code.co_firstlineno)]
    commented = _COMMENTED_PLACE.findall(comment)
    places += (
        Location(code.co_filename, int(n)) for f, n in commented if places[0].file.endswith(f)
    )
    places += (Location(file, int(line)) for file, line in _FRAME.findall(text))
    places = [place for place in places if not is_ours(place.file)]
    users = [place for place in places if not PurePath(place.file).is_relative_to(_TORCH)]
    return next(reversed(users or places), None)
