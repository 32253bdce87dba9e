"""The code of each released version, from git."""

import io
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMITS = {"0.1.0": "eb02bf9", "0.2.0": "8c889b3"}


def extract(version: str, folder: Path) -> Path:
    """Put that version's package in `folder`, which can then go first on `PYTHONPATH`."""
    archive = ["git", "archive", COMMITS[version], "countermand"]
    packed = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(packed)) as files:
        files.extractall(folder, filter="data")
    return folder
