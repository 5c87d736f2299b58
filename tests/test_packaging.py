"""The wheel, and what the scripts say that they need."""

import re
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import NAMES, ROOT, new_python


@pytest.mark.slow
def test_the_wheel_runs_from_any_directory(tmp_path):
    new_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall("site")
    installed = {path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"}
    assert installed == {"plainpg", "plainpg_benchmark", *(f"{name}.py" for name in NAMES)}

    Path("benchmark.py").write_text("raise SystemExit('someone else\\'s benchmark')")
    env, flags = {"PYTHONPATH": str(tmp_path / "site")}, ["--", "--total-timesteps", "128"]
    sweep = ["--scripts", "pg_a2c", "--env-ids", "CartPole-v1", "--seeds", "1", "--out", "runs", *flags]
    new_python("-m", "plainpg_benchmark.sweep", *sweep, env=env)
    assert "pg_a2c" in new_python("-m", "plainpg_benchmark.compare", "runs", "--out", "figures", env=env).stdout
    assert "--clip-coef" in new_python("-m", "ppo_discrete", "--help", env=env).stdout


def test_a_script_declares_all_that_it_imports(script):
    source = Path(script.__file__).read_text()
    block = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)[1]
    declared = tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"]
    imported = set(re.findall(r'(?m)(?:^ *import |^ *from |import_module\(")(\w+)', source))
    imported -= {*sys.stdlib_module_names, "plainpg"}
    assert {re.match(r"\w+", requirement)[0] for requirement in declared} == imported | {"tensorboard"}  # via torch
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {x for x in project if not x.startswith("filelock")} == {
        re.sub(r"\[.*\]", "", requirement) for requirement in declared
    }
