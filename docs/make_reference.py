"""Writes reference.md and api.md from the code: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fulgurite
from fulgurite import dialects
from fulgurite.dialects import loop, nvfuser
from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.ir import literals, sizes, types
from fulgurite.ir.op import REQUIRED
from fulgurite.ir.operator import GRADIENTS, Operator
from fulgurite.ir.value import OPERATORS
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.pipelines.syntax import describe_options

PATH = Path(__file__).with_name("reference.md")
# An op without a type rule has no docstring, but a comment above its definition.
_COMMENTED = re.compile(r'((?:^#.*\n)+)\w+ = Operator\(\s*"([\w.]+)"', re.MULTILINE)


def _prose(thing: object) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names) + ".", 100)


def _types() -> Iterator[str]:
    yield "## Types"
    yield from map(_prose, (types.TensorType, types.ScalarType, types.TapeType))
    yield "## Sizes and literals"
    yield _prose(sizes)
    yield f"```text\n{_prose(literals).partition(chr(10) * 2)[2]}\n```"
    yield "The functions:\n" + _listed(sorted(sizes.FUNCTIONS))


def _signature(operator: Operator) -> str:
    if operator.variadic:
        return f"{operator.name}(...)"
    names = (p.name + ("" if p.default is REQUIRED else "?") for p in operator.parameters)
    return f"{operator.name}({', '.join(names)})"


def _ops() -> Iterator[str]:
    source = "".join(p.read_text() for p in Path(dialects.__file__).parent.rglob("*.py"))
    comments = {name: text.replace("#", "") for text, name in _COMMENTED.findall(source)}
    yield "## Ops"
    yield (
        "Each overload in `torch.ops` is an op with its schema's arguments, such as\n"
        "`torch.aten.add.Tensor`. Each function of sizes is an op on symbolic scalars, such as\n"
        "`torch.scalar.mul`. `func.func`, `func.call` and `func.return` are MLIR's.\n"
        "The others follow; `?` marks an argument with a default."
    )
    for dialect in ("torch", "prim", "fusion", "mem"):
        rows = ["| Op | Gradient rule | Meaning |", "|---|---|---|"]
        for name, operator in sorted(OPERATORS.items()):
            is_listed = name.startswith(f"{dialect}.") and not name.startswith("torch.scalar.")
            if is_listed and not isinstance(operator, Aten):
                meaning = comments.get(name) or (operator.infer and _prose(operator.infer)) or ""
                if kind := getattr(operator, "kind", None):
                    meaning = f"{kind.name.capitalize()}. {meaning}"
                rule = "yes" * (
                    name in GRADIENTS or name == "prim.reduce" or operator in flow.OPERATORS
                )
                rows.append(f"| `{_signature(operator)}` | {rule} | {_cell(meaning)} |")
        yield f"### `{dialect}`"
        yield "\n".join(rows)
    yield from _low_dialects()
    yield "### ATen ops that `decompose` rewrites"
    short = (name.removeprefix("torch.aten.").removesuffix(".default") for name in DECOMPOSITIONS)
    yield _listed(sorted(short))


def _low_dialects() -> Iterator[str]:
    others = {
        "loop": "Each pointwise `prim` op also exists for numbers and tiles, as in `loop.add`.",
        "nvfuser": "These call the function of `fd.ops` that has their name:\n"
        + _listed(sorted(f"nvfuser.{name}" for name in nvfuser.OPS)),
    }
    defined = {"loop": (loop.types.ValueType, loop.types.BufferType), "nvfuser": (nvfuser.ValType,)}
    for dialect, rest in others.items():
        yield from (f"### `{dialect}`", "Unstable. [Kernels and targets](kernels.md) has examples.")
        yield from map(_prose, defined[dialect])
        rows = ["| Op | Meaning |", "|---|---|"]
        for name, operator in sorted(OPERATORS.items()):
            if name.startswith(f"{dialect}.") and operator.description:
                rows.append(f"| `{_signature(operator)}` | {_cell(operator.description)} |")
        yield from ("\n".join(rows), rest)


def _passes() -> Iterator[str]:
    yield "## Passes"
    for name, kind in sorted(BUILT_IN.items()):
        yield from (f"### `{name}`", _prose(kind))
        if required := getattr(kind, "requires", ()):
            yield f"It requires: {_listed(required)}"
        if promised := getattr(kind, "establishes", None):
            yield f"It establishes that {promised.claim}."
        if options := describe_options(kind):
            yield "\n".join(f"- `{option}`" for option in options)
        if kind is fulgurite.passes.Default:
            yield "It runs:\n" + _listed([step.name for step in kind().passes()])


def reference() -> str:
    title = "# Reference\n\nGenerated from the code by `python docs/make_reference.py`."
    return "\n\n".join((title, *_types(), *_ops(), *_passes())) + "\n"


def _describe(name: str, thing: Any, level: str) -> Iterator[str]:
    thing = inspect.unwrap(thing)
    if inspect.isfunction(thing) or name in ("Builder", "Checker", "Executable", "Property"):
        given = (
            p for p in inspect.signature(thing).parameters.values() if p.name not in ("self", "cls")
        )
        name += str(inspect.Signature([p.replace(annotation=p.empty) for p in given]))
    yield f"{level} `{name}`"
    yield from filter(None, [_prose(thing)])


def api() -> str:
    parts = [
        "# Python API",
        "Each name in `fulgurite`. Generated by `python docs/make_reference.py`.",
    ]
    for name in sorted(fulgurite.__all__, key=str.lower):
        parts += _describe(name, thing := getattr(fulgurite, name), "##")
        for member, value in vars(thing).items() if inspect.isclass(thing) else ():
            is_code = inspect.isfunction(value) or isinstance(value, property | classmethod)
            if is_code and "_" not in (member[0], member[-1]) and value.__doc__:
                parts += _describe(f"{name}.{member}", getattr(value, "__func__", value), "###")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
    PATH.with_name("api.md").write_text(api(), encoding="utf-8")
