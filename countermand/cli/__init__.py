"""The `countermand` command. A command imports what it uses only when it runs."""

import gc
import io
import os
import sys


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # No argument, path or output could have an accent.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # At the default, collecting takes a fifth of the time that the imports do.
    gc.set_threshold(50_000)
    from countermand.cli.app import app
    from countermand.cli.output import fail
    from countermand.model.errors import CountermandError

    try:
        app(prog_name="countermand")
    except CountermandError as error:
        sys.exit(fail(error, as_json="--json" in sys.argv))
