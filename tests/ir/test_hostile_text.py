"""Text can neither exhaust the machine nor become code."""

import linecache
import time

import pytest
import torch
from ir_opt.commands import opt

import fulgurite
from fulgurite import InvalidIR, parse_module

T = '!torch.tensor<[4], f32, "cpu">'


def sized(size):
    return f'func.func @f(%x: !torch.tensor<[{size}], f32, "cpu">) {{ func.return }}'


def main(ops, arguments=f"%x: {T}"):
    return f"func.func @main({arguments}) {{\n{ops}\nfunc.return\n}}"


def attributed(attributes):
    return f"builtin.module attributes {{{attributes}}} {{}}"


def squarings(count):
    scalar = "!torch.scalar<i64, symbolic>"
    ops = (f"%k{n + 1} = torch.scalar.mul(%k{n}, %k{n}) : {scalar}" for n in range(count))
    return main("\n".join(ops), f"%k0: {scalar}")


SUMS = [f"(s{n} + 1)" for n in range(40)]
WIDE = f'!torch.tensor<[{", ".join(SUMS)}], f32, "cpu">'
BLOCKS = "".join(f'^b{n}(%a{n}: i1): "a.c"() : () -> ()' for n in range(300))
BLOW_UPS = {
    "product of sums": (sized("*".join(SUMS)), "2000 factors"),
    "elements of sums": (main(f"%0 = prim.reshape(%x, [4]) : {T}", f"%x: {WIDE}"), "2000 factors"),
    "doubling calls": (sized("max(2, (s1 + 1)*" * 30 + "s0" + ")" * 30), "2000 factors"),
    "power": (sized("pow(9, pow(9, 9))"), "1024 bits"),
    "power of symbols": (sized("pow(s0, pow(s0, s0))"), "1024 bits"),
    "rounding": (sized("round(1, -99999999999) - 1"), "at least 0"),
    "long product": (sized("*".join(["s0"] * 10**5)), "at most 256 parts"),
    "long number": (sized("9" * 10**6), "too large"),
    "open string": (attributed('a = "' + "x" * 100), "not closed"),
    "bad escape": (attributed('a = "' + "x" * 100 + '\\q"'), "backslash"),
    "rank": (sized(", ".join("1" * 65)), "at most 64 dimensions"),
    "brackets": (sized("(" * 10**6), "deeper than the limit of 64"),
    "signs": (sized("- " * 10**5 + "1"), "nests too deeply"),
    "angles": (attributed("a = " + "tuple<" * 10**5), "nests too deeply"),
    "integer type": (attributed("a = 1 : i99999999999"), "too large"),
    "splat": (attributed("a = dense<1> : tensor<99999999999xi64>"), "elements in all"),
    "many splats": (attributed("a = [" + 'dense<"0x01"> : tensor<99999xi8>, ' * 99), "in all"),
    "splat of bytes": (attributed('a = dense<"0x01"> : tensor<99999999999xi8>'), "in all"),
    "rank of a splat": (attributed(f"a = dense<1> : tensor<{'999999x' * 10**3}i8>"), "64 dimen"),
    "many blocks": (main(f'"a.b"() ({{ {BLOCKS} }}) : () -> ()'), "at most 256 blocks"),
    "wide elements": (attributed("a = dense<1> : tensor<1xi99999999999>"), "too large"),
    "wide array": (attributed("a = array<i99999999999: 1>"), "too large"),
    "resource": (attributed("a = dense_resource<x> : tensor<1xi8>"), "outside the module"),
    "bit vector": (main("%0 = smt.bv.constant #smt.bv<1> : !smt.bv<99999999999>"), "register_dial"),
    "aliases of types": (
        "!t0 = i1\n" + "".join(f"!t{n + 1} = tuple<!t{n}, !t{n}>\n" for n in range(60)) + main(""),
        "at most 1024 characters",
    ),
    "aliases": ("#a = [1, 1]\n#b = [#a, #a]\n" + main(""), "an alias can stand only"),
    "scalar chain": (squarings(60), "at most 10000 steps"),
}


@pytest.mark.parametrize("case", BLOW_UPS)
def test_refused_quickly(case):
    (text, message), start = BLOW_UPS[case], time.process_time()
    with pytest.raises(InvalidIR, match=rf"<text>:\d+:\d+: error: .*{message}"):
        parse_module(text)
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "op",
    [
        'torch.aten.save.default(%x, "{path}")',
        '%0 = torch.aten.from_file.default("{path}", shared = true, size = 4) : {T}',
        '%0 = torch.debugprims.load_tensor.default("{path}", [4], [1]) : {T}',
        'torch.aten._print.default("{path}")',
        "torch.aten.manual_seed.default(1)",
        '%0 = torch.alias(%x, "prim.data.default") : {T}',
    ],
)
def test_ops_that_reach_outside_tensors(op, tmp_path):
    status, out, err = opt(main(op.format(path=tmp_path / "touched", T=T)), "--run")
    assert (status, out) == (1, "") and "does more than compute tensors" in err
    assert not any(tmp_path.iterdir())


def test_custom_ops_of_this_process_can_be_named():
    @torch.library.custom_op("hostile_text::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    assert opt(main(f"%0 = torch.hostile_text.twice.default(%x) : {T}"), "--run").status == 0


@pytest.mark.parametrize(
    "text",
    [
        'func.func @f(%n: !torch.scalar<i64, symbolic> {torch.symbol = "s0+exit()"}) {func.return}',
        attributed('torch.hints = {"s0;print(1)" = 2}'),
        attributed('torch.hints = {s0 = "print(1)"}'),
        attributed('torch.assumptions = #torch.literal<["print(1)"]>'),
        main("", f'%x: {T} {{torch.strides = #torch.literal<["print(1)"]>}}'),
        sized("print(1)"),
        'func.func @"a\\0Aprint(1)"() { func.return }',
    ],
)
def test_names_that_would_be_evaluated(text):
    with pytest.raises(InvalidIR):
        parse_module(text)


def test_no_name_or_string_reaches_generated_source():
    text = f"""func.func @main(%marker_x: {T}) -> {T} {{
      %marker_y = prim.exp(%marker_x) {{marker_key = "marker"}} : {T} loc("*/ marker":1:1)
      %any = torch.aten.any.default(%marker_y) : !torch.tensor<[], bool, "cpu">
      torch.aten._assert_async.msg(%any, "'); marker #")
      func.return %marker_y : {T}
    }}"""
    for target in ("c", "nvfuser"):
        status, source, _ = opt(text, "-p", f"fuse,lower-to-{target}", "--emit", "source")
        assert status == 0 and "marker" not in source
    known = set(linecache.cache)
    executable = fulgurite.Executable(parse_module(text))
    executable(torch.ones(4))
    (generated,) = (name for name in set(linecache.cache) - known if name.startswith("<fulgurite"))
    assert "marker" not in "".join(linecache.getlines(generated))
