"""`python -m tests.upgrades.record VERSION` adds the recordings that this version lacks.

It never replaces one, and it writes to a release's folder only with that release's code.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import countermand
from countermand.model import names
from countermand.testing import ScriptedModel, SimulatedAgent, local_temporal
from countermand.worker import logs
from tests.upgrades import delegations, recordings, releases, scenes
from tests.upgrades.recorder import Recorder

PACKAGE = Path(countermand.__file__).parent
_NEVER_STARTED = {names.LIVENESS}
"""Served only for what an earlier version left open."""
_LATER_SCENES = {(0, 3): "tests.upgrades.scenes_of_0_3"}
"""By the first version that can play them."""


def source_of(package):
    return {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}


def names_in_use():
    source = "".join(source_of(PACKAGE).values())
    defined = re.findall(
        r"(?:workflow\.defn|service_workflow|define)\(\s*(?:name=)?names\.(\w+)", source
    )
    ids = [id for name, id in vars(names).items() if name.endswith("PATCH")]
    # The frameworks cannot import `names`, so each has its ids beside its code.
    ids += re.findall(r'^\w+_PATCH = "(countermand\.[^"]+)"', source, re.MULTILINE)
    return {
        # Those that begin with the first have its marker, and none of their own.
        "patches": sorted({id for id in ids if not id.startswith(f"{names.PATCH}.")}),
        "workflows": sorted({getattr(names, name) for name in defined} - _NEVER_STARTED),
    }


async def play(last, folder, server, model):
    delegations.undos_may_end.clear()
    delegations.lingering_may_end.clear()
    model.choose = None
    with tempfile.TemporaryDirectory() as store:
        async with SimulatedAgent(when=scenes.WHEN) as agent, asyncio.timeout(300):
            config = {
                "agents": {"agent": {"a2a": agent.url}},
                "store": {"folder": store},
                "sweep_every": 0,
                "host": "recorder",
            }
            recorder = Recorder(server.address, f"recorded-{last}", config, agent, model)
            await scenes.SCENES[last](recorder)
        files = {
            f.name: base64.b64encode(f.read_bytes()).decode() for f in Path(store).glob("??/*")
        }
    for name, value in (recorder.recordings | ({f"store-{last}": files} if files else {})).items():
        if not (path := folder / f"{name}.json.gz").exists():
            recordings.write(path, value)
            print(f"recorded {name}", flush=True)


async def record(folder):
    logs.configure(level="error")
    folder.mkdir(exist_ok=True)
    if not (listed := folder / recordings.NAMES).exists():
        listed.write_text(json.dumps(names_in_use(), indent=2) + "\n")
    for first, module in _LATER_SCENES.items():
        if tuple(map(int, folder.name.split("."))) >= first:
            import_module(module)
    async with local_temporal(ui_port=None) as server, ScriptedModel() as model:
        os.environ.update(recordings.environment(model.url))
        try:
            for last in scenes.SCENES:
                if not (folder / f"{last}.json.gz").exists():
                    await play(last, folder, server, model)
        finally:
            delegations.threads_may_end.set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("--loaded", action="store_true", help="do not take the code from git")
    options = parser.parse_args()
    version, folder = options.version, recordings.RECORDED / options.version
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        parser.error("a version is three numbers, such as 0.3.0")
    if version == "0.1.0":
        parser.error("the scenes need the features of 0.2.0 or later")
    if version in releases.COMMITS:
        with tempfile.TemporaryDirectory() as scratch:
            code = releases.extract(version, Path(scratch))
            if not options.loaded:
                command = [sys.executable, "-P", "-m", __spec__.name, version, "--loaded"]
                path = {"PYTHONPATH": f"{code}{os.pathsep}{releases.ROOT}"}
                sys.exit(subprocess.run(command, env=os.environ | path).returncode)
            if source_of(code / "countermand") != source_of(PACKAGE):
                parser.error(f"{PACKAGE} is not the code of {version}")
    elif folder.exists():
        parser.error(
            f"it is not known which code recorded {version}: if that is released, put its commit "
            "in tests/upgrades/releases.py, and otherwise delete its folder"
        )
    asyncio.run(record(folder))


if __name__ == "__main__":
    main()
