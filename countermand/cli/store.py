"""`countermand clean-store`."""

from typing import TYPE_CHECKING, Annotated

import typer

from countermand.cli import options, output
from countermand.model.text import plain

if TYPE_CHECKING:
    from temporalio.client import Client

    from countermand.ops.store_cleanup import Cleanup

_LEAST_AGE = 3600


def clean_store(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    older_than: Annotated[
        str, typer.Option(metavar="D", help="Spare what was written or set aside more recently.")
    ] = "24h",
    codec: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="Another fleet's codec. May be repeated."),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A Temporal profile for another server. Likewise."),
    ] = None,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="A namespace that used the store, and is gone. Likewise."),
    ] = None,
    unattributed: Annotated[
        bool,
        typer.Option(
            "--unattributed", help="Clean what 0.2.0 wrote too. Each namespace must be on record."
        ),
    ] = False,
    config: options.ConfigFile = None,
    json: options.Json = False,
) -> None:
    """Set aside the stored values that no retained run refers to, and remove those set aside
    earlier. It is safe while workers run.
    """

    async def main() -> int:
        from countermand.model.errors import UsageError
        from countermand.ops.store_cleanup import clean
        from countermand.settings.converter import load_codec

        if (age := options.duration("--older-than", older_than)) < _LEAST_AGE:
            raise UsageError("--older-than: give 1h or more, as a new value may not be in use yet")
        cleanup = await clean(
            (await options.connect(config)).temporal,
            older_than=age,
            dry_run=dry_run,
            others=[await _connect(name) for name in profile or ()],
            codecs=[*map(load_codec, codec or ())],
            forget=forget or (),
            unattributed=unattributed,
        )
        output.document(cleanup) if json else _print(cleanup, dry_run)
        return output.OK

    output.execute(main())


async def _connect(profile: str) -> "Client":
    """By the profile alone. The TEMPORAL_* variables are those of the first server."""
    import os
    from pathlib import Path

    from temporalio.client import Client
    from temporalio.envconfig import ClientConfigProfile

    from countermand.model.errors import UsageError, describe

    file = os.environ.get("TEMPORAL_CONFIG_FILE")
    try:
        found = ClientConfigProfile.load(
            profile, config_source=Path(file) if file else None, disable_env=True
        )
        return await Client.connect(**found.to_client_connect_config())
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(f"--profile {profile}: cannot connect: {describe(error)}") from None


def _print(cleanup: "Cleanup", dry_run: bool) -> None:
    output.say(plain(f"Read {cleanup.workflows:,} workflows in {', '.join(cleanup.namespaces)}."))
    output.say(plain(f"In {cleanup.store}{', this would leave' if dry_run else ''}:"))
    for name in ("kept", "set_aside", "put_back", "removed"):
        amount = getattr(cleanup, name)
        output.say(f"  {name.replace('_', ' '):<9}  {amount.values:,} ({amount.bytes:,} bytes)")
    if (old := cleanup.unattributed).values:
        output.say(
            f"{old.values:,} more ({old.bytes:,} bytes) are older than the record of who uses this "
            "store. If the namespaces above are all that ever did, give --unattributed."
        )
