import shutil
import subprocess

import pytest

from dev.interop.environments import ROOT
from tests.conftest import agent, bank, book, feed, feed_fault, fleet, temporal  # noqa: F401


@pytest.fixture(scope="session")
def program():
    """The path of a program from a pinned conda-forge package, installed on first use."""

    def install(package, name):
        folder = ROOT / package.replace("=", "-")
        if not (folder / "bin" / name).exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            assert conda, f"{package} comes from conda-forge; install micromamba, mamba or conda"
            channel = ["--override-channels", "-c", "conda-forge"]
            subprocess.run(
                [conda, "create", "-q", "-y", "-p", folder, *channel, package], check=True
            )
        return folder / "bin" / name

    return install
