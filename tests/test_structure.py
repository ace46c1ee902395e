"""Rules that the source keeps as a whole."""

import ast
import re
from pathlib import Path

import pytest
import torch

import fulgurite
from fulgurite.dialects import prim
from fulgurite.ir.operator import GRADIENTS
from fulgurite.ir.value import OPERATORS
from fulgurite.torch_internals.dispatcher import operator_names

PACKAGE = Path(fulgurite.__file__).parent
LAYERS = (
    *("torch_internals", "runtime", "ir", "dialects", "analysis", "capture", "targets", "passes"),
    *("lowering", "pipelines", "checking", "frontend", "integrations", "explain", "saving"),
    *("program", "exporting", "ir_opt", "conformance", "universe"),
)
PRIVATE = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]")
# Private, although no underscore says so.
UNDOCUMENTED = {"item_memo", "pass_arg_as_tensor", "boxed_grads_call", "maybe_clear_saved_tensors"}
PRIMS = {name: each for name, each in OPERATORS.items() if isinstance(each, prim.Prim)}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports_of(layer):
    paths = (*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py"))
    return [(path.name, name) for path in paths for name in imports(path)]


def test_every_entry_of_the_package_has_its_place_in_the_order():
    entries = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {entry.removesuffix(".py") for entry in entries} == {*LAYERS, "__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_entry_imports_only_from_those_before_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    ours = [(file, name) for file, name in imports_of(layer) if name.startswith("fulgurite")]
    assert not [(file, name) for file, name in ours if f"{name}.".split(".")[1] not in allowed]


def test_runtime_does_not_import_xdsl():
    assert not [each for each in imports_of("runtime") if each[1].startswith("xdsl")]


def names_in(path):
    """Each attribute with and without its owner, each string, and each public name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield from (ast.unparse(node), node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Name) and node.id[0] != "_":
            yield node.id


def test_private_names_of_torch_stand_in_one_place():
    owners = (torch.nn.Module(), torch.ones(1), torch.ops.aten.sin.default, torch.autograd.Function)
    members = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    members = (members | UNDOCUMENTED) - {name.split(".")[1] for name in operator_names()}
    members.discard("_handle")  # A library of ctypes has one too.
    found = [
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        if "torch_internals" not in path.parts
        for name in (*imports(path), *names_in(path))
        if name in members or (PRIVATE.match(name) and ".aten." not in name)
    ]
    assert not found


def test_neither_aot_autograd_nor_inductor_is_imported():
    names = {name for path in PACKAGE.rglob("*.py") for name in imports(path)}
    assert not [name for name in names if name.startswith(("torch._inductor", "torch._functorch"))]


def test_every_prim_has_a_type_rule_an_implementation_and_a_gradient():
    assert all(each.infer and each.impl for each in PRIMS.values())
    never_has_grad = ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not")
    never_has_grad += ("full", "iota", "uniform")
    is_expanded_first = {"prim.reduce"}
    lacking = PRIMS.keys() - GRADIENTS.keys() - is_expanded_first
    assert lacking == {f"prim.{name}" for name in never_has_grad}
