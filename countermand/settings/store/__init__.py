"""Where Temporal's external storage keeps large values: in Temporal, a folder or an S3 bucket."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from temporalio import activity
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
from countermand.settings.store.segments import Segmented
from countermand.settings.store.temporal import InTemporal

__all__ = ["Folder", "Namespace", "data_folder"]


@dataclass(frozen=True, kw_only=True)
class Marked(StorageDriverWorkflowInfo):
    """The target of a payload from one of our workflows."""

    is_public: bool
    """Any program may ask Temporal for it."""
    repeats: bool = False
    """It is for an activity that a loop may give its whole conversation, turn after turn."""
    is_replay: bool = False


@dataclass(frozen=True)
class _Selector:
    """A program without Countermand cannot follow a reference. So unless a store has been set,
    what such a program may read stays in its place for as long as Temporal can hold it there.
    """

    store: ContentStore
    segments: Segmented
    """In that store."""
    small_segments: Segmented
    """In Temporal, so that a value that history could hold never needs a folder or a bucket."""
    delegations: set[str]
    over: int = limits.INLINE_BYTES
    """The size from which a payload of ours is stored."""
    least: int = limits.PAYLOAD_BYTES
    """The size from which a payload is stored, whoever may read it."""
    writes: bool = True

    def __call__(
        self, context: StorageDriverSelectContext, payload: Payload
    ) -> StorageDriver | None:
        target, size = context.target, payload.ByteSize()
        if isinstance(target, Marked):
            is_ours, repeats = not target.is_public, target.repeats
            if repeats and target.is_replay and size < limits.PAYLOAD_BYTES:
                return None  # History has it already, and a replay must not wait for the store.
        else:
            kind = (target.type if target else None) or ""
            is_ours = kind in self.delegations or kind.startswith(names.PREFIX)
            repeats = is_ours and _is_reading_earlier_turns()
        if not self.writes:
            return None
        # What a codec has encrypted or compressed shares nothing with any other value.
        is_plain = payload.metadata.get("encoding") == b"json/plain"
        if repeats and is_plain and size <= limits.SEGMENTED_BYTES:
            return self.segments if size >= limits.INLINE_BYTES else self.small_segments
        return self.store if size >= self.over and (is_ours or size >= self.least) else None


def _is_reading_earlier_turns() -> bool:
    """The SDK does not say which activity a result is of, but stores it in that activity's task."""
    return activity.in_activity() and activity.info().activity_type == names.READ_EARLIER


def storage(settings: StoreSettings) -> ExternalStorage:
    """New values go to the last driver. What is in the others stays readable."""
    former = Folder(data_folder() / "store")
    drivers: list[ContentStore] = [InTemporal(), former]
    if settings.folder is not None:
        drivers[-1] = Folder(settings.folder, former)
    if settings.s3 is not None:
        drivers.append(Bucket(settings))
    if not settings.is_set:
        drivers.reverse()
    segmented = _segmented(drivers)
    least = 0 if settings.is_set else limits.PAYLOAD_BYTES
    selector = _Selector(drivers[-1], segmented[-1], _in_temporal(segmented), set(), least=least)
    return ExternalStorage([*segmented, *drivers], selector, limits.REPEATING_BYTES)


def _segmented(stores: list[ContentStore]) -> list[Segmented]:
    return [Segmented(each) for each in stores]


def _in_temporal(drivers: list[Segmented]) -> Segmented:
    return next(each for each in drivers if isinstance(each.holder, InTemporal))


def used_from(namespace: Source, given: ExternalStorage) -> ExternalStorage:
    if not isinstance(selector := given.driver_selector, _Selector):
        return given
    drivers = [each.used_from(namespace) for each in _stores(given)]
    if drivers == _stores(given):
        return given
    segmented = _segmented(drivers)
    selector = replace(
        selector, store=drivers[-1], segments=segmented[-1], small_segments=_in_temporal(segmented)
    )
    return replace(given, drivers=[*segmented, *drivers], driver_selector=selector)


def for_all_over(size: int, given: ExternalStorage) -> ExternalStorage:
    if isinstance(selector := given.driver_selector, _Selector):
        selector, size = replace(selector, over=size, least=0), min(size, limits.REPEATING_BYTES)
    return replace(given, driver_selector=selector, payload_size_threshold=size)


def threshold(given: ExternalStorage) -> int:
    """The size from which a value goes to the store."""
    selector = given.driver_selector
    return selector.over if isinstance(selector, _Selector) else given.payload_size_threshold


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
