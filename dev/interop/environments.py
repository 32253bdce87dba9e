"""Pinned environments for other people's programs, built on first use under `.interop/`.

Each is rebuilt when its pins change. Test processes that want the same one wait for each other.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / ".interop"

INSTALL = (sys.executable, str(ROOT.parent / "dev/scripts/install"))

_CONDAS = ("micromamba", "mamba", "conda")

QUIET = {
    "DO_NOT_TRACK": "1",
    "AGNO_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_TESTING": "true",  # Or it collects a trace of its first run, and offers to upload it.
    "CREWAI_PLUS_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false",
    "NO_UPDATE_NOTIFIER": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
"""Variables that turn off telemetry, update checks and look-ups of cloud metadata."""


def python_environment(name: str, requirements: Path) -> Path:
    """The interpreter of a virtual environment that holds `requirements`."""

    def build(folder: Path) -> None:
        _run(sys.executable, "-m", "venv", "--without-pip", str(folder))
        _run(*INSTALL, str(folder / "bin/python"), "-r", str(requirements))

    return _built(name, requirements.read_bytes() + sys.version.encode(), build) / "bin/python"


def node_environment(name: str, package_json: Path) -> Path:
    """A folder whose `node_modules` holds what `package_json` names."""

    def build(folder: Path) -> None:
        if not shutil.which("npm"):
            raise RuntimeError(f"the environment {name} needs npm; install Node.js 20 or later")
        shutil.copy(package_json, folder / "package.json")
        flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
        _run("npm", "install", *flags, cwd=folder)

    return _built(name, package_json.read_bytes(), build)


def conda_program(package: str, name: str) -> Path:
    """The path of a program from a pinned conda-forge package."""

    def build(folder: Path) -> None:
        if not (conda := next(filter(None, map(shutil.which, _CONDAS)), None)):
            raise RuntimeError(f"{package} comes from conda-forge; install micromamba or conda")
        channel = ["--override-channels", "-c", "conda-forge"]
        _run(conda, "create", "-q", "-y", "-p", str(folder / "env"), *channel, package)

    folder = package.replace("=", "-").rstrip("_*")
    return _built(folder, package.encode(), build) / "env/bin" / name


def made_file(name: str, python: Path, script: Path, *arguments: str) -> Path:
    """The file that a script writes, whose path is its last argument."""

    def build(folder: Path) -> None:
        _run(str(python), str(script), *arguments, str(folder / name))

    return _built(name, script.read_bytes() + repr(arguments).encode(), build) / name


def _built(name: str, pins: bytes, build: Callable[[Path], None]) -> Path:
    folder = ROOT / name
    # A virtual environment does not survive being moved, so its path is part of the stamp.
    stamp, wanted = folder / ".pins", hashlib.sha256(pins + bytes(folder)).hexdigest()
    ROOT.mkdir(exist_ok=True)
    with (ROOT / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == wanted):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.write_text(wanted)
    return folder


def _run(*command: str, cwd: Path | None = None) -> None:
    done = subprocess.run(command, cwd=cwd, env=os.environ | QUIET, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-4000:]}")
