"""The package, installed away from the checkout as a user would install it."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.fleet import ROOT

pytestmark = pytest.mark.timeout(600)

MODULE = """
import asyncio
from pathlib import Path

import httpx
from temporalio import activity

from countermand import Saga, Undo, delegation

client = httpx.AsyncClient()

@activity.defn
def make(name: str) -> None:
    Path(name).touch()

@activity.defn
def unmake(undo: Undo[str, None]) -> None:
    Path(undo.input).rename("undone")

@delegation
async def name(saga: Saga) -> None:
    await saga.step(make, "made", undo=unmake)
    await asyncio.sleep(3600)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the work tree as it is now."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    who = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], [*who, "commit", "-m", "all"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.rare)])
def test_run_works_from_an_installed_package(source, tmp_path, origin):
    target = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
        [target] = tmp_path.glob("*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(target).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"countermand"}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python")
    run(*pip, "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", target)

    (tmp_path / "mymodule.py").write_text(MODULE)
    command = [tmp_path / "venv/bin/countermand", "run", "mymodule:name", "--cancel-after", "2s"]
    outcome = json.loads(run(*command, "--json", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}))
    assert (outcome["state"], outcome["clean"]) == ("canceled", True)
    assert (tmp_path / "undone").exists() and not (tmp_path / "made").exists()

    run(command[0], "init", tmp_path / "new", env=os.environ | {"PYTHONPATH": ""})
    written = [path for path in (tmp_path / "new").rglob("*") if path.is_file()]
    assert len(written) == len([*(ROOT / "countermand/ops/project_template").rglob("*.in")])

    lacking = subprocess.run([command[0], "gateway", "mymodule"], capture_output=True, cwd=tmp_path)
    assert b"countermand[gateway]" in lacking.stderr and b"Traceback" not in lacking.stderr
