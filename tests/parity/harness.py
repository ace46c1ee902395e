"""Runs a test's body in eager and then compiled, and compares what the two runs observe."""

import inspect
import warnings

import pytest
import torch

import fulgurite

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# For what takes the simulator long.
SLOW_DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.sweep])]
# For what even eager cannot do on the simulator.
REAL_DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])]
# (rtol, atol). Fused half-precision code rounds once where eager rounds after every operator.
TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
}


def torch_before(version):
    """For code that versions of Dynamo trace differently."""
    return torch.__version__ < version


def parity(body=None, *, fallback=False, rejects=False, devices=DEVICES):
    """Make a test of `body(compile, device, ...)`, which returns nested observations.

    The body runs twice from one seed: with the identity as `compile`, then with Fulgurite. Every
    program must really be compiled, unless `fallback` says that some of the code is expected to
    run in eager; then `explain()` must say why. `rejects` is for a body that also makes invalid
    calls: its valid calls must compile, and the others may be left to eager.
    """
    if body is None:
        return lambda body: parity(body, fallback=fallback, rejects=rejects, devices=devices)

    def test(**arguments):
        programs = []

        def compile(model, **options):
            programs.append(fulgurite.lower(model, **options).run_passes("default"))
            return programs[-1]

        torch.manual_seed(0)
        expected = body(lambda model, **options: model, **arguments)
        assert expected is not None, "the body observes nothing"
        torch.manual_seed(0)
        assert_same(body(compile, **arguments), expected)
        check_explanations(programs, fallback, rejects)

    signature = inspect.signature(body)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    test.__name__, test.__doc__ = body.__name__, body.__doc__
    test.pytestmark = getattr(body, "pytestmark", [])
    return pytest.mark.parametrize("device", devices)(test)


def names_of(table, *quick):
    """Parametrize `name` by the keys of a table. Only `make sweep` runs all but the `quick`."""
    names = [pytest.param(x, marks=() if x in quick else pytest.mark.sweep) for x in table]
    return pytest.mark.parametrize("name", names)


def check_explanations(programs, fallback=False, rejects=False):
    assert programs, "the body compiles nothing"
    explanations = [program.explain() for program in programs]
    reasons = [
        key.partition(" in eager: ")[2]
        for explanation in explanations
        for key in explanation.fallbacks
        # After an error, the model itself runs, so that its own handlers see it.
        if " in eager: " in key and "an op raised" not in key and "has to see its ops" not in key
    ]
    if fallback:
        untraced = [each for each in explanations if each.compilations == 0]
        reasons += [reason for each in untraced for reason in each.graph_breaks]
        assert reasons and all(reasons), "explain() gives no reason for running in eager"
    else:
        assert rejects or not reasons, f"ran in eager: {reasons}"
        compiled = [any(graph.executable for graph in program.graphs) for program in programs]
        assert (any if rejects else all)(compiled), "nothing was compiled"


def assert_same(actual, expected, path="result"):
    mismatch = f"{path}: compiled gives {actual!r}, eager gives {expected!r}"
    assert type(actual) is type(expected), mismatch
    if isinstance(expected, torch.Tensor):
        for name in ("dtype", "shape", "device", "layout", "requires_grad"):
            assert_same(getattr(actual, name), getattr(expected, name), f"{path}.{name}")
        if not expected.is_meta:
            rtol, atol = TOLERANCES.get(expected.dtype.to_real(), (0, 0))
            values = [tensor.detach().to_dense() for tensor in (actual, expected)]
            torch.testing.assert_close(*values, rtol=rtol, atol=atol, equal_nan=True, msg=mismatch)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), mismatch
        for key, value in expected.items():
            assert_same(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), mismatch
        for at, value in enumerate(expected):
            assert_same(actual[at], value, f"{path}[{at}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5, nan_ok=True), mismatch
    else:
        assert actual == expected, mismatch


def raised(function):
    """The class of the exception that `function()` raises, or None."""
    try:
        function()
    except Exception as error:  # noqa: BLE001
        return type(error)
    return None


def warned(function, text):
    """Whether `function()` gives a warning that holds `text`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return any(text in str(warning.message) for warning in caught)


def compiled_at_most(program, times):
    """True of a plain callable too, so that a body can return it."""
    return not isinstance(program, fulgurite.Program) or program.explain().compilations <= times


def graph_breaks(program):
    """Empty for a plain callable too, so that a body can return it."""
    return list(program.explain().graph_breaks) if isinstance(program, fulgurite.Program) else []


def leaf(*shape, device, **options):
    return torch.randn(shape, device=device, requires_grad=True, **options)


def layout(tensor):
    return tensor.stride(), tensor.storage_offset()


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
