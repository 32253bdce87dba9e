"""`countermand init`, and the project that it writes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import ROOT


def shell(command, folder):
    venv = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env = os.environ | venv | {"XDG_DATA_HOME": str(folder / "data")}
    return subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.heavy
@pytest.mark.rare
def test_the_commands_in_its_readme_work(tmp_path):
    assert shell("countermand init 'my shop'", tmp_path).returncode == 0
    project = tmp_path / "my shop"
    [block] = re.findall(r"```sh\n(.*?)```", (project / "README.md").read_text(), re.DOTALL)
    run, test = (shell(command, project) for command in block.splitlines())
    assert run.returncode == 0 and "canceled  clean" in run.stdout, run.stderr
    assert "hold_seat  step  undone" in run.stdout
    assert [seat.read_text() for seat in (project / "seats").iterdir()] == ["released"]
    assert test.returncode == 0 and "1 passed" in test.stdout, test.stdout
    assert shell(f"ruff check --config '{ROOT}/pyproject.toml' --ignore I", project).returncode == 0


def test_it_writes_nothing_where_one_of_its_files_is_taken(tmp_path):
    (tmp_path / "worker.py").write_text("mine")
    (tmp_path / "tests").touch()
    done = shell("countermand init .", tmp_path)
    assert done.returncode == 2 and "already has tests, worker.py" in done.stderr
    assert len([*tmp_path.iterdir()]) == 2 and (tmp_path / "worker.py").read_text() == "mine"
    assert "it is a file" in shell("countermand init worker.py", tmp_path).stderr
