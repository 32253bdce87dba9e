"""Removes from the store what no retained run refers to.

Neither a folder nor a bucket can delete a value only if nobody has just written it again, and
Temporal lists a new run late. So one clean-up only sets a value aside, where readers still find it.
A later one, which has read every history anew, removes it or puts it back.
"""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.converter import PayloadCodec
from temporalio.service import RPCError

from countermand.client import namespace, store_users
from countermand.client.rpc import in_parallel, translated
from countermand.client.store_users import StoreUser
from countermand.model.errors import CountermandError, Unavailable, UsageError, describe
from countermand.model.values import Record
from countermand.ops.store_references import References
from countermand.settings.store import DIGEST, Area, ContentStore, Stored, stores_of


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


@dataclass
class _Plan:
    kept: list[Stored] = field(default_factory=list)
    set_aside: list[Stored] = field(default_factory=list)
    put_back: list[Stored] = field(default_factory=list)
    removed: list[Stored] = field(default_factory=list)


async def clean(
    client: Client,
    *,
    older_than: float,
    dry_run: bool = False,
    others: Sequence[Client] = (),
    codecs: Sequence[PayloadCodec] = (),
    forget: Collection[str] = (),
) -> Cleanup:
    """Clean the store to which `client` writes. `others` reach the namespaces that it cannot."""
    stores, own_codec = stores_of(client.data_converter), client.data_converter.payload_codec
    store, cutoff = stores[-1], time.time() - older_than
    references = References(stores, [own_codec, *codecs] if own_codec else codecs)
    with _explained(store, "nothing was changed"):
        users = await store_users.recorded(store)
        reached, forgotten = await _reach(users, [client, *others], forget, store)
        for each in reached.values():
            with translated(each):
                await references.read_namespace(each)
        # Listed last, so that what was written again during the reading shows as new.
        values, aside = await _values(store, ""), await _values(store, "set-aside")
    plan = _plan(values, aside, references.digests, cutoff)
    if not dry_run:
        with _explained(store, "it is safe to run this again"):
            await _carry_out(plan, store)
            await in_parallel(lambda id: store.delete(id, "namespaces"), forgotten)
    return Cleanup(
        store=str(store),
        namespaces=[str(user) for user in users if user.id in reached],
        workflows=references.workflows,
        **{
            name: Amount(values=len(some), bytes=sum(each.size for each in some))
            for name, some in vars(plan).items()
        },
    )


async def _reach(
    users: list[StoreUser], clients: list[Client], forget: Collection[str], store: ContentStore
) -> tuple[dict[str, Client], list[str]]:
    """A client for each namespace that uses the store, by its id, and the ids to forget."""
    with translated(first := clients[0]):
        if (await namespace.info(first)).id not in {user.id for user in users}:
            raise UsageError(
                f"no worker of the namespace {first.namespace!r} has recorded that it uses "
                f"{store}; check the config and TEMPORAL_ADDRESS, or start a worker"
            )
    reached = {}
    for user in users:
        for client in clients:
            config = client.config(active_config=True)
            config["namespace"], config["plugins"] = user.namespace, []
            with contextlib.suppress(RPCError):
                if (await namespace.info(there := Client(**config))).id == user.id:
                    reached[user.id] = there
                    break
    missed = [user for user in users if user.id not in reached]
    if unknown := [str(user) for user in missed if user.id not in forget]:
        raise Unavailable(
            f"{store} is also used by {', '.join(unknown)}, which cannot be read from here; give "
            "a --profile that reaches it, or --forget ID if it is gone for good"
        )
    return reached, [user.id for user in missed]


async def _values(store: ContentStore, area: Area) -> list[Stored]:
    return [each for each in await store.contents(area) if DIGEST.fullmatch(each.name)]


def _plan(values: list[Stored], aside: list[Stored], wanted: set[str], cutoff: float) -> _Plan:
    plan = _Plan()
    for each in aside:
        if each.name in wanted:
            plan.put_back.append(each)
        else:
            (plan.removed if each.written < cutoff else plan.kept).append(each)
    # Never onto a copy that this clean-up, or another beside it, may be removing.
    spared = wanted | {each.name for each in aside}
    for each in values:
        unused = each.name not in spared and each.written < cutoff
        (plan.set_aside if unused else plan.kept).append(each)
    return plan


async def _carry_out(plan: _Plan, store: ContentStore) -> None:
    async def move(value: Stored, source: Area, target: Area) -> None:
        try:
            await store.move(value.name, source, target)
        except Exception as error:
            if not store.is_missing(error):  # Another clean-up may have moved it.
                raise

    await in_parallel(lambda value: move(value, "set-aside", ""), plan.put_back)
    await in_parallel(lambda value: store.delete(value.name, "set-aside"), plan.removed)
    await in_parallel(lambda value: move(value, "", "set-aside"), plan.set_aside)


@contextlib.contextmanager
def _explained(store: ContentStore, consequence: str) -> Iterator[None]:
    try:
        yield
    except CountermandError as error:
        raise type(error)(f"{error} ({consequence})") from None
    except Exception as error:
        raise Unavailable(f"cannot clean {store}: {describe(error)} ({consequence})") from None
