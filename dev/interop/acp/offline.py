"""Runs a real coding agent where it can reach nothing but its scripted model."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dev.interop.environments import node_environment

HERE = Path(__file__).parent
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


def installed(agent):
    """The folder of the agent's programs."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip(f"{agent} is run only in a network namespace, which needs `unshare --user`")
    pins = HERE / f"pins/{agent}/package.json"
    return node_environment(f"acp-{agent}", pins) / "node_modules/.bin"


def offline(agent, *arguments):
    return [
        *ISOLATED,
        sys.executable,
        str(HERE / f"peers/offline_{agent}.py"),
        *map(str, arguments),
    ]


def working_in(folder):
    everyone = psutil.process_iter(["cwd", "name"])
    return [process.info["name"] for process in everyone if process.info["cwd"] == str(folder)]
