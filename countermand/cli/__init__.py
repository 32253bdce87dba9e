"""The `countermand` command. A command imports what it uses only when it runs."""

import sys


def main() -> None:
    from countermand.cli.app import app
    from countermand.cli.output import fail
    from countermand.model.errors import CountermandError

    try:
        app(prog_name="countermand")
    except CountermandError as error:
        sys.exit(fail(error, as_json="--json" in sys.argv))
