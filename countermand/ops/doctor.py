"""Checks all that a fleet depends on, and says how to mend what is wrong."""

import asyncio
import contextlib
import re
import secrets
import uuid
from collections.abc import Awaitable, Callable, Sequence
from shlex import quote
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetSystemInfoRequest
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, TLSConfig

from countermand.adapters import Adapter
from countermand.addons.bulk.blocks import BlockReader
from countermand.agents.mcp.settings import MCPSettings
from countermand.client import listing, listing_lag, namespace, versions
from countermand.client.client import Client
from countermand.client.rpc import is_gone, translated
from countermand.model import names
from countermand.model.errors import CountermandError, Lost, Unavailable, describe
from countermand.model.values import Part, Record
from countermand.saga.visibility import KEYS, LABELS, type_name
from countermand.settings import visibility_reads
from countermand.settings.config import Config
from countermand.settings.converter import discard, fetch, store_part
from countermand.settings.store import stores_of

OLDEST_SERVER = (1, 28)
"""An older one does not say that a run was reset, nor which task queue an activity waits on."""
_PATIENCE = 15
_LONGEST_LAG = 8
_CLOUD = (".tmprl.cloud", ".api.temporal.io")


class Check(Record):
    name: str
    ok: bool
    detail: str


async def run_checks(
    config: Config, connect: Callable[[], Awaitable[Client]], adapters: list[type[Adapter]]
) -> list[Check]:
    agents = [_check(f"agent {name}", _agent(config, name, adapters)) for name in config.agents]
    return [*await _fleet(connect), *await asyncio.gather(*agents)]


async def _fleet(connect: Callable[[], Awaitable[Client]]) -> list[Check]:
    try:
        client = await connect()
    except CountermandError as error:
        return [Check(name="temporal", ok=False, detail=str(error))]
    first = await _check("temporal", _namespace(client))
    if not first.ok:
        return [first]
    queue = client.task_queue
    answer = asyncio.ensure_future(namespace.ask_workers(client.temporal, queue, ""))
    checks = await asyncio.gather(
        _check("server version", _server_version(client)),
        _check("search attributes", _search_attributes(client)),
        _check(f"workflows on {queue}", _pollers(client, queue, answer, workflows=True)),
        *(
            _check(f"activities on {name}", _pollers(client, name, answer, workflows=False))
            for name in (queue, names.control_queue(queue), names.watch_queue(queue))
        ),
        _check("versions", _versions(client)),
        _check("sweep", _schedule(client)),
        _check("store", _store(client)),
        _check("open runs", _open_runs(client), 2 * _PATIENCE),
        _check("blocks", _blocks(client)),
    )
    return [first, *(each for each in checks if each.detail or not each.ok)]


async def _check(name: str, check: Awaitable[str], patience: float = _PATIENCE) -> Check:
    try:
        return Check(name=name, ok=True, detail=await asyncio.wait_for(check, patience))
    except TimeoutError:
        return Check(name=name, ok=False, detail=f"no answer in {patience}s")
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, CountermandError) else error
        return Check(name=name, ok=False, detail=describe(cause))


async def _namespace(client: Client) -> str:
    temporal = client.temporal
    with translated(temporal):
        found = await temporal.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=temporal.namespace)
        )
    days = found.config.workflow_execution_retention_ttl.seconds / 86400
    address = temporal.service_client.config.target_host
    kept = "1 day" if days == 1 else f"{days:g} days"
    return f"{address}, namespace {temporal.namespace}, which keeps closed runs for {kept}"


async def _server_version(client: Client) -> str:
    info = await client.temporal.workflow_service.get_system_info(GetSystemInfoRequest())
    needed = f"Countermand needs {'.'.join(map(str, OLDEST_SERVER))} or later"
    if not (found := re.match(r"(\d+)\.(\d+)", info.server_version)):
        return f"the server does not say; {needed}"
    if (version := (int(found[1]), int(found[2]))) < OLDEST_SERVER:
        raise Unavailable(f"{info.server_version}, and {needed}; upgrade the server")
    if version < (1, 31):
        needed += ", and 1.31 for Worker Versioning and to put stops and undos first"
    return f"{info.server_version}; {needed}"


async def _search_attributes(client: Client) -> str:
    missing = [] if await namespace.is_searchable(client.temporal) else [*KEYS]
    missing += [] if await namespace.has_labels(client.temporal) else [LABELS]
    if not missing:
        return "registered"
    config = client.temporal.service_client.config
    server = config.tls.domain if isinstance(config.tls, TLSConfig) else None
    command = add_command(server or config.target_host, client.temporal.namespace, missing)
    raise Unavailable(
        "not registered, or only in the last minute: runs work, but the UI cannot search them. "
        f"Run: {command}"
    )


def add_command(server: str, name: str, keys: Sequence[SearchAttributeKey[Any]]) -> str:
    """Temporal Cloud does not offer the operator's API."""
    if server.partition(":")[0].lower().endswith(_CLOUD):
        pairs = (f"--search-attribute {key.name}={type_name(key)}" for key in keys)
        return f"tcld namespace search-attributes add --namespace {quote(name)} {' '.join(pairs)}"
    pairs = (f"--name {key.name} --type {type_name(key)}" for key in keys)
    return f"temporal operator search-attribute create --namespace {quote(name)} {' '.join(pairs)}"


async def _pollers(
    client: Client, queue: str, answer: Awaitable[str | None], workflows: bool
) -> str:
    routing = await versions.routing(client.temporal, queue, workflows)
    found = routing.taking_new_runs()
    if (why := routing.why_unserved()) and not (found and await asyncio.shield(answer) is not None):
        raise Unavailable(why)
    if not found:
        raise Unavailable("no worker is polling; start one with `countermand worker`")
    # Temporal goes on listing a worker that has stopped, so one must also answer.
    who = ", ".join(sorted(found))
    if await asyncio.shield(answer) is None:
        raise Unavailable(
            f"no worker answers, though {who} polled of late; start one with `countermand worker`"
        )
    return f"a worker answers; polled of late by {who}"


async def _versions(client: Client) -> str:
    """Nothing, where Worker Versioning is not in use."""
    routing = await versions.routing(client.temporal, client.task_queue)
    if routing.current is None and not routing.others():
        return ""
    said = [f"{versions.name_of(routing.current) if routing.current else 'none'} is current"]
    for each in routing.others():
        count = await visibility_reads.count(client.temporal, routing.query_for_pinned_to(each))
        ramping = " is ramping and" * (each == routing.ramping)
        said.append(f"{versions.name_of(each)}{ramping} has open pinned runs: {count}")
    return "; ".join(said)


async def _schedule(client: Client) -> str:
    id = names.sweep_id(client.task_queue)
    try:
        schedule = (await client.temporal.get_schedule_handle(id).describe()).schedule
    except RPCError as error:
        if not is_gone(error):
            raise
        if not client.config.sweep_every:
            return "not scheduled, as the config says; run `countermand sweep` yourself"
        raise Unavailable("not scheduled; a worker installs it when it starts") from None
    if schedule.state.paused:
        raise Unavailable(f"paused. Run: temporal schedule toggle --unpause -s {quote(id)}")
    periods = (f"every {each.every.total_seconds():g}s" for each in schedule.spec.intervals)
    return ", ".join([*periods, "and when a worker finds an orphan"])


async def _open_runs(client: Client) -> str:
    await listing_lag.catch_up_to_now(client.temporal, _LONGEST_LAG)
    if stuck := await listing.stuck(client.temporal, client.task_queue):
        raise Unavailable(
            f"{len(stuck)} stuck; see `countermand ls --needs-attention`. {stuck[0].trouble}"
        )
    return "none is stuck"


async def _blocks(client: Client) -> str:
    blocks = await BlockReader(client.temporal, client.task_queue).read()
    return "; ".join(str(block.selector) for block in blocks) or "none"


async def _store(client: Client) -> str:
    # A new value, because a store need not write one that it has.
    converter, part = client.temporal.data_converter, Part(text=f"doctor {uuid.uuid4()}")
    if await fetch(converter, reference := await store_part(converter, part)) != part:
        raise Unavailable("what was read back is not what was written")
    with contextlib.suppress(Unavailable):  # Only a clean-up needs the right to delete.
        await discard(converter, reference)
    for store in stores_of(converter)[-1:]:
        with contextlib.suppress(Lost):  # A lost value must not look like an outage.
            await store.read(secrets.token_hex(32))
    assert converter.external_storage is not None
    return f"wrote to and read from {converter.external_storage.drivers[-1]}"


async def _agent(config: Config, name: str, adapters: list[type[Adapter]]) -> str:
    (settings := config.agents[name]).check()
    settings.check_credentials()
    if settings.credentials is not None:
        config.make_agent(name, adapters)
        return "its credentials function was loaded; with no user to act for, it was not called"
    if isinstance(settings, MCPSettings):
        return await _mcp_server(name, settings)
    agent = config.make_agent(name, adapters)
    try:
        if refusal := await agent.prepare():
            raise Unavailable(refusal.detail or "it cannot be sent to")
    finally:
        await agent.aclose()
    said = {"a2a": "its card was read", "acp": "its command was found"}
    return said.get(agent.protocol, "its adapter takes its settings")


async def _mcp_server(name: str, settings: MCPSettings) -> str:
    from countermand.agents.mcp.probe import survey

    found = await survey(name, settings)
    if unknown := set(settings.read_only) - found.evidence.keys():
        raise Unavailable(f"read_only names {min(unknown)!r}, which is not one of its tools")
    unchecked = [tool for tool, evidence in found.evidence.items() if evidence == "none"]
    warning = f"; a cancel of {len(unchecked)} of them will be unconfirmed" if unchecked else ""
    return f"it lists {len(found.tools)} tools, in MCP {found.version}{warning}"
