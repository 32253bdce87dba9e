"""`countermand init`."""

from pathlib import Path
from typing import Annotated

import typer

from countermand.cli import options, output


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if it is not there.")],
    json: options.Json = False,
) -> None:
    """Write a small working project, with a test. No file is overwritten."""
    from countermand.ops import new_project

    options.make_folder("DIR", folder)
    files = new_project.write(folder)
    if json:
        output.document({"files": files})
    else:
        output.say(f"Wrote {len(files)} files. {folder / 'README.md'} has the commands to try.")
