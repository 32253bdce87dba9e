"""Removes from the store what no retained run refers to.

No kind of store can delete a value only if nobody has just written it again, and
Temporal lists a new run late. So one clean-up only sets a value aside, where readers still find it.
A later one, which has read every history anew, removes it or puts it back.
"""

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.converter import PayloadCodec
from temporalio.service import RPCError

from countermand.client import namespace
from countermand.client.rpc import in_parallel, translated
from countermand.model.errors import CountermandError, Unavailable, UsageError, describe
from countermand.model.values import Record
from countermand.ops.store_references import References
from countermand.settings.store import stores_of
from countermand.settings.store.content import Area, ContentStore, Stored
from countermand.settings.store.temporal import InTemporal
from countermand.settings.store.users import SharedStore, StoreUser


class Amount(Record):
    values: int
    bytes: int


class Cleanup(Record):
    store: str
    namespaces: list[str]
    workflows: int
    kept: Amount
    set_aside: Amount
    put_back: Amount
    removed: Amount
    unattributed: Amount
    """Not in use as far as is known, but older than the record of who uses the store."""


@dataclass
class _Plan:
    kept: list[Stored] = field(default_factory=list)
    set_aside: list[Stored] = field(default_factory=list)
    put_back: list[Stored] = field(default_factory=list)
    removed: list[Stored] = field(default_factory=list)
    unattributed: list[Stored] = field(default_factory=list)


@dataclass
class _Users:
    """Who may refer to the values in a folder or a bucket."""

    reached: dict[str, Client] = field(default_factory=dict)
    """By how each is described."""
    gone: list[str] = field(default_factory=list)
    known_since: float = 0
    known_until: float = math.inf
    """What was written outside these times may be of use to a namespace that was not read."""


async def clean(
    client: Client,
    *,
    older_than: float,
    dry_run: bool = False,
    others: Sequence[Client] = (),
    codecs: Sequence[PayloadCodec] = (),
    forget: Collection[str] = (),
    unattributed: bool = False,
) -> Cleanup:
    """Clean the store to which `client` writes, and what its namespace has in Temporal.

    `others` reach the namespaces that it cannot.
    """
    stores, own_codec = stores_of(client.data_converter), client.data_converter.payload_codec
    store, cutoff = stores[-1], time.time() - older_than
    in_temporal = next(each for each in stores if isinstance(each, InTemporal))
    references = References(stores, [own_codec, *codecs] if own_codec else codecs)
    with _explained(store, "nothing was changed"):
        users = _Users({client.namespace: client})
        if isinstance(store, SharedStore):
            users = await _reach(store, [client, *others], forget, cutoff)
            users.known_since = 0 if unattributed else await store.recorded_since()
        for each in users.reached.values():
            with translated(each):
                await references.read_namespace(each)
        # Listed last, so that what was written again during the reading shows as new.
        wanted = references.digests
        plans: dict[ContentStore, _Plan] = {
            in_temporal: await _plan(in_temporal, wanted, cutoff, _Users())
        }
        if store is not in_temporal:
            plans[store] = await _plan(store, wanted, cutoff, users)
        ended = {each.name for each in await in_temporal.terminated() if each.digest in wanted}
    if not dry_run:
        with _explained(store, "it is safe to run this again"):
            await in_parallel(_if_there(in_temporal, in_temporal.renew), ended)
            for cleaned, plan in plans.items():
                await _carry_out(plan, cleaned)
            await in_parallel(lambda id: store.delete(id, "namespaces"), users.gone)
    return Cleanup(
        store=str(store),
        namespaces=list(users.reached),
        workflows=references.workflows,
        **{
            name: _amount([each for plan in plans.values() for each in getattr(plan, name)])
            for name in vars(_Plan())
        },
    )


def _amount(some: list[Stored]) -> Amount:
    return Amount(values=len({each.digest for each in some}), bytes=sum(each.size for each in some))


async def _reach(
    store: SharedStore, clients: list[Client], forget: Collection[str], cutoff: float
) -> _Users:
    recorded, users, unknown = await store.users(), _Users(), []
    with translated(first := clients[0]):
        if (await namespace.info(first)).id not in {user.id for user, _ in recorded}:
            raise UsageError(
                f"no worker of the namespace {first.namespace!r} has recorded that it uses "
                f"{store}; check the config and TEMPORAL_ADDRESS, or start a worker"
            )
    for user, renewed in recorded:
        if there := await _client_for(user, clients):
            users.reached[str(user)] = there
        elif user.id in forget or (user.temporary_since is not None and renewed < cutoff):
            users.gone.append(user.id)
        elif user.temporary_since is not None:
            users.known_until = min(users.known_until, user.temporary_since)
        else:
            unknown.append(str(user))
    if unknown:
        raise Unavailable(
            f"{store} is also used by {', '.join(unknown)}, which cannot be read from here; give "
            "a --profile that reaches it, or --forget ID if it is gone for good"
        )
    return users


async def _client_for(user: StoreUser, clients: list[Client]) -> Client | None:
    for client in clients:
        config = client.config(active_config=True)
        config["namespace"], config["plugins"] = user.namespace, []
        with contextlib.suppress(RPCError):
            if (await namespace.info(there := Client(**config))).id == user.id:
                return there
    return None


async def _plan(store: ContentStore, wanted: set[str], cutoff: float, users: _Users) -> _Plan:
    plan, cutoff = _Plan(), min(cutoff, users.known_until)
    values, aside = await _values(store, ""), await _values(store, "set-aside")
    # Never onto a copy that this clean-up, or another beside it, may be removing.
    spared = {each.name for each in aside}
    for some, if_wanted, if_unused in (
        (aside, plan.put_back, plan.removed),
        (values, plan.kept, plan.set_aside),
    ):
        for each in some:
            if each.digest in wanted:
                if_wanted.append(each)
            elif each.written >= cutoff or (some is values and each.name in spared):
                plan.kept.append(each)
            else:
                (plan.unattributed if each.written < users.known_since else if_unused).append(each)
    return plan


async def _values(store: ContentStore, area: Area) -> list[Stored]:
    return [each for each in await store.contents(area) if each.digest]


async def _carry_out(plan: _Plan, store: ContentStore) -> None:
    move = _if_there(store, store.move)
    await in_parallel(lambda value: move(value.name, "set-aside", ""), plan.put_back)
    await in_parallel(lambda value: store.delete(value.name, "set-aside"), plan.removed)
    await in_parallel(lambda value: move(value.name, "", "set-aside"), plan.set_aside)


def _if_there(
    store: ContentStore, change: Callable[..., Awaitable[None]]
) -> Callable[..., Awaitable[None]]:
    async def call(*arguments: str) -> None:
        try:
            await change(*arguments)
        except Exception as error:
            if not store.is_missing(error):  # Another clean-up may have moved it.
                raise

    return call


@contextlib.contextmanager
def _explained(store: ContentStore, consequence: str) -> Iterator[None]:
    try:
        yield
    except CountermandError as error:
        raise type(error)(f"{error} ({consequence})") from None
    except Exception as error:
        raise Unavailable(f"cannot clean {store}: {describe(error)} ({consequence})") from None
