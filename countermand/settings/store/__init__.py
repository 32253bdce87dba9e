"""Where Temporal's external storage keeps large values: in Temporal, a folder or an S3 bucket."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    StorageDriver,
    StorageDriverSelectContext,
    StorageDriverWorkflowInfo,
)

from countermand.model import limits, names
from countermand.settings.config import StoreSettings
from countermand.settings.store.bucket import Bucket
from countermand.settings.store.content import ContentStore, Namespace, Source
from countermand.settings.store.folder import Folder, data_folder
from countermand.settings.store.temporal import InTemporal

__all__ = ["Folder", "Namespace", "data_folder"]


@dataclass(frozen=True, kw_only=True)
class Marked(StorageDriverWorkflowInfo):
    """The target of a payload from one of our workflows."""

    is_public: bool
    """Any program may ask Temporal for it."""


@dataclass(frozen=True)
class _Selector:
    """A program without Countermand cannot follow a reference. So unless a store has been set,
    what such a program may read stays in its place for as long as Temporal can hold it there.
    """

    store: ContentStore
    delegations: set[str]
    least: int = limits.PAYLOAD_BYTES
    """The size from which a payload is stored, whoever may read it."""
    writes: bool = True

    def __call__(
        self, context: StorageDriverSelectContext, payload: Payload
    ) -> StorageDriver | None:
        if isinstance(context.target, Marked):
            is_ours = not context.target.is_public
        else:
            kind = (context.target.type if context.target else None) or ""
            is_ours = kind in self.delegations or kind.startswith(names.PREFIX)
        return self.store if self.writes and (is_ours or payload.ByteSize() >= self.least) else None


def storage(settings: StoreSettings) -> ExternalStorage:
    """New values go to the last driver. What is in the others stays readable."""
    former = Folder(data_folder() / "store")
    drivers: list[ContentStore] = [InTemporal(), former]
    if settings.folder is not None:
        drivers[-1] = Folder(settings.folder, former)
    if settings.s3 is not None:
        drivers.append(Bucket(settings))
    if settings.is_set:
        selector = _Selector(drivers[-1], set(), least=0)
    else:
        drivers.reverse()
        selector = _Selector(drivers[-1], set())
    return ExternalStorage(drivers, selector, limits.INLINE_BYTES)


def used_from(namespace: Source, given: ExternalStorage) -> ExternalStorage:
    if not isinstance(selector := given.driver_selector, _Selector):
        return given
    drivers = [each.used_from(namespace) for each in _stores(given)]
    return replace(given, drivers=drivers, driver_selector=replace(selector, store=drivers[-1]))


def for_all_over(size: int, given: ExternalStorage) -> ExternalStorage:
    if isinstance(selector := given.driver_selector, _Selector):
        selector = replace(selector, least=0)
    return replace(given, driver_selector=selector, payload_size_threshold=size)


def read_only(given: ExternalStorage) -> ExternalStorage:
    if not isinstance(selector := given.driver_selector, _Selector):
        return given
    return replace(given, driver_selector=replace(selector, writes=False))


def note_delegations(converter: DataConverter, delegations: Iterable[str]) -> None:
    """Workflows of these types are ours."""
    given = converter.external_storage
    if given is not None and isinstance(given.driver_selector, _Selector):
        given.driver_selector.delegations.update(delegations)


def stores_of(converter: DataConverter) -> list[ContentStore]:
    """New values go to the last. There are none if the user brought a storage of their own."""
    return _stores(converter.external_storage) if converter.external_storage else []


def _stores(given: ExternalStorage) -> list[ContentStore]:
    return [driver for driver in given.drivers if isinstance(driver, ContentStore)]
