"""The text of a pipeline. Space may stand between any two parts.

pipeline ::= pass (`,` pass)*
pass     ::= name (`{` option* `}`)?
option   ::= name (`=` value (`,` value)*)?
value    ::= word | string
"""

import contextlib
import dataclasses
import itertools
import re
import types
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.passes import ModulePass

from fulgurite.ir.errors import suggest
from fulgurite.pipelines.registry import find_pass

_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,={}"']++)"""
_PASS = re.compile(r"""\s*([\w.-]+)\s*(?:\{((?:"[^"]*"|'[^']*'|[^{}"'])*+)\}\s*)?(?:,\s*|\Z)""")
_OPTION = re.compile(rf"\s*([\w-]+)(?:\s*=\s*({_VALUE}(?:\s*,\s*{_VALUE}(?!\s*=))*))?\s*,?\s*")
# The most particular reading of a word comes first.
_WORDS: dict[type, Any] = {
    types.NoneType: {"none": None}.__getitem__,
    bool: {"true": True, "false": False}.__getitem__,
    int: int,
    float: float,
    str: str,
}


class Option(NamedTuple):
    type: Any
    # `dataclasses.MISSING` if it has to be given.
    default: Any


def options_of(kind: type[ModulePass]) -> dict[str, Option]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: Option(
            hints[field.name],
            field.default_factory() if callable(field.default_factory) else field.default,
        )
        for field in dataclasses.fields(kind)
        if field.init and field.name != "name"
    }


def describe_options(kind: type[ModulePass]) -> list[str]:
    """Each as `name: type = default`."""
    return [
        f"{name.replace('_', '-')}: {_type_name(type)}"
        + ("" if default is dataclasses.MISSING else f" = {default!r}")
        for name, (type, default) in options_of(kind).items()
    ]


def parse_passes(text: str) -> list[ModulePass]:
    found = _scan(_PASS, text.strip(), "a pipeline is written as in 'autodiff,default{target=c}'")
    return [_configure(find_pass(name), options or "") for name, options in found]


def _scan(pattern: re.Pattern[str], text: str, form: str) -> list[tuple[Any, ...]]:
    found, position = [], 0
    while position < len(text):
        if not (match := pattern.match(text, position)):
            raise ValueError(f"cannot read {text[position:][:60]!r}: {form}")
        found.append(match.groups())
        position = match.end()
    return found


def _configure(kind: type[ModulePass], text: str) -> ModulePass:
    options, given = options_of(kind), {}
    for key, values in _scan(_OPTION, text.strip(), "options are written as in {a=1 b=text}"):
        name = key.replace("-", "_")
        if name not in options:
            known = [known_name.replace("_", "-") for known_name in options]
            hint = suggest(key, known) if known else "it takes none"
            raise ValueError(f"the pass {kind.name} has no option {key!r}; {hint}")
        if name in given:
            raise ValueError(f"the option {key!r} of {kind.name} is given twice")
        try:
            given[name] = _convert(re.findall(_VALUE, values or ""), options[name].type)
        except ValueError:
            wanted, got = _type_name(options[name].type), values or "no value"
            raise ValueError(
                f"the option {key!r} of {kind.name} takes {wanted}, got {got}"
            ) from None
    for name, option in options.items():
        if option.default is dataclasses.MISSING and name not in given:
            raise ValueError(
                f"the pass {kind.name} needs an option: write {kind.name}{{{name}=...}}"
            )
    return kind(**given)


def _convert(words: Sequence[str], wanted: Any) -> Any:
    is_union = typing.get_origin(wanted) in (typing.Union, types.UnionType)
    choices = typing.get_args(wanted) if is_union else (wanted,)
    if not words and (bool in choices or types.NoneType in choices):
        return None if types.NoneType in choices else True
    if len(words) == 1:
        is_quoted = words[0][0] in "\"'"
        word = words[0][1:-1] if is_quoted else words[0]
        literals = (choice for choice in choices if typing.get_origin(choice) is typing.Literal)
        for value in itertools.chain(*map(typing.get_args, literals)):
            if str(value) == word:
                return value
        if is_quoted and str in choices:
            return word
        for kind, read in _WORDS.items():
            if kind in choices:
                with contextlib.suppress(KeyError, ValueError):
                    return read(word)
    for choice in choices:
        if typing.get_origin(choice) is tuple:
            return tuple(_convert([word], typing.get_args(choice)[0]) for word in words)
    raise ValueError(words)


def _type_name(type: Any) -> str:
    if typing.get_origin(type):
        return str(type).replace("typing.", "")
    return getattr(type, "__name__", str(type))
