"""Installed from a wheel or a git URL, the package works far from its checkout."""

import os
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.one_torch
ROOT = Path(__file__).parents[1]
AFTER_THE_EXAMPLE = """
fast.explain().save_html("report.html")
assert torch.compile(gated, backend="fulgurite")(x, weight)[0].grad_fn.name() == "CompiledBackward"
print(fulgurite.__file__)
"""


def files_of(package):
    found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in found if path.is_file()}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_readmes_example_and_ir_opt_run(tmp_path, source):
    def run(*command):
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            command, cwd=tmp_path, env=settings, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    project, environment = tmp_path / "project", tmp_path / "environment"
    shutil.copytree(ROOT / "fulgurite", project / "fulgurite")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    venv.create(environment)
    # It borrows the dependencies, but not the `.pth` file beside them that leads to the checkout.
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, offline = environment / "bin/python", ("--no-deps", "--no-build-isolation")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", *offline, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], ["commit", "--message=Start"]):
            run(*git, *command)
        requirement = f"git+{project.as_uri()}"
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    shutil.rmtree(project)

    assert Path("py.typed") in files_of(packages / "fulgurite") == files_of(ROOT / "fulgurite")
    example = "".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()))
    printed = run(python, "-c", example + AFTER_THE_EXAMPLE)
    assert "fallbacks: 0" in printed and str(packages) in printed
    lowered = run(environment / "bin/ir-opt", "gated.mlir", "-p", "default", "--check")
    assert "fusion.launch" in lowered
