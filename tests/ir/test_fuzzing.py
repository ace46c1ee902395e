"""Any text either parses and prints back to itself, or raises `InvalidIR`."""

import re
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from fulgurite import InvalidIR, format_module, parse_module
from fulgurite.ir import sizes

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=300)
ATOMS = st.sampled_from(
    ["0", "1", "2", "7", "-1", "0.5", "1.0e300", "inf", "nan", str(2**63), "s0", "s1", "n0", "k0"]
)
SIZES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds(
            "{}({})".format,
            st.sampled_from(sorted(sizes.FUNCTIONS)),
            st.lists(inner, min_size=1, max_size=3).map(", ".join),
        )
    ),
    max_leaves=6,
)
SYNTAX = st.sampled_from(
    [
        *'[]<>(){},:=?%@#!^"\\',
        *("f32", "i64", "bool", "grad", "static", "symbolic", "none", "true", "[]", '"cpu"', '""'),
        *("complex(", "device(", "!torch.tensor", "!torch.scalar", "!torch.tape", "%0", "@main"),
    ]
)
JUNK = SYNTAX | ATOMS | st.text(max_size=3)

# Small, since it is parsed for each example, but with every kind of op and attribute.
MODULE = (Path(__file__).parent / "every_construct.mlir").read_text()
TOKENS = re.findall(r'"[^"]*"|[%@!#^]?[\w.]+|\s+|.', MODULE)
WORDS = [at for at, token in enumerate(TOKENS) if not token.isspace()]


def parses_or_is_refused(text):
    try:
        printed = format_module(parse_module(text))
    except InvalidIR as error:
        assert error.place and error.message
    else:
        assert format_module(parse_module(printed)) == printed


def taking(type):
    return f"func.func @f(%x: {type}) {{ func.return }}"


@QUICK
@given(SIZES)
def test_sizes(size):
    parses_or_is_refused(taking(f'!torch.tensor<[{size}], f32, "cpu">'))
    parses_or_is_refused(f"builtin.module attributes {{a = #torch.literal<{size}>}} {{}}")


@QUICK
@given(st.sampled_from(["tensor<", "tensor<[2], ", "scalar<", "tape"]), st.lists(JUNK, max_size=8))
def test_types(start, rest):
    parses_or_is_refused(taking(f"!torch.{start}{' '.join(rest)}>"))


def test_the_module_to_mutate_is_valid():
    assert "fusion.kernel" in format_module(parse_module(MODULE))


@QUICK
@given(st.randoms(use_true_random=True), JUNK)
def test_mutated_modules(random, junk):
    tokens = list(TOKENS)
    tokens[random.choice(WORDS)] = random.choice([junk, "", TOKENS[random.choice(WORDS)]])
    parses_or_is_refused("".join(tokens))
