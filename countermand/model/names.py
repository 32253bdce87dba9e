"""The names that workflows, workers and clients share through Temporal. Histories store them."""

import hashlib
from collections.abc import Callable

from countermand.model import limits
from countermand.model.errors import UsageError, clip

TASK_QUEUE = "countermand"
PLUGIN = "countermand"

# Memo keys.
OPTIONS = "countermand"
LINK = "countermand.parent"
IDENTITY = "countermand.identity"
"""For a run that acts for a user, and must be out of reach of that user's selectors and blocks."""
PLACE = "countermand.place"
"""For a run that sends an undo message: the `host` and `cwd` of the work that it undoes."""
SESSIONS = "countermand.sessions"
"""For the same: the sessions of the run whose work it undoes."""
CONTINUED = "countermand.continued"
RESUMES = "countermand.resumes"
INPUT_DIGEST = "countermand.input-digest"
STATUS = "countermand.status"
JOURNAL = "countermand.journal"
VALUES = "countermand.values"
OUTCOME = "countermand.outcome"
A2A_ORIGIN = "countermand.a2a"
A2A_PARTS = "countermand.a2a-parts"
CHAT_ORIGIN = "countermand.chat"
LEDGER = "countermand.ledger"
ABRIDGED = "countermand.abridged"
"""In a write that only makes the memo smaller."""
IN_HISTORY = "in_history"
"""A key of the value that such a write puts in the place of a large one."""
EFFECTS = "countermand.effects"
"""Set once a step of the run has called an `@effect` function."""
PASSES_QUESTIONS = "countermand.passes-questions"
"""A run with this memo waits behind work, and not behind a question."""
HAS_EARLIER = "countermand.has-earlier"
"""Set once a run in a conversation has read the earlier turns."""
TOLD = "countermand.told"
"""Like TIPS and TELL, it is only in the histories of 0.1.0."""

# Search attributes.
STATE = "CountermandState"
REASON = "CountermandReason"
PRINCIPAL = "CountermandPrincipal"
LABELS = "CountermandLabels"
CLEAN = "CountermandClean"
SLOW = "CountermandSlow"
CANCELING_SINCE = "CountermandCancelingSince"

# Signals, updates and queries.
CANCEL = "cancel"
ANSWER = "answer"
REPORTS = "countermand.reports"
RENEWAL = "countermand.renewal"
EFFECT = "countermand.effect"
EFFECT_STANDING = "countermand.effect-standing"
NOTICE = "countermand.notice"
TIPS = "countermand.tips"
GO = "countermand.go"
CLAIM = "countermand.claim"
TURN = "countermand.turn"
CHECK = "countermand.check"
CHECK_KEYS = "countermand.check-keys"
REPAIR = "countermand.repair"
ORDER = "countermand.order"
UNTIL_IDLE = "countermand.until-idle"
SUPERSEDED = "countermand.superseded"
LOOK = "countermand.look"
FEED_ENTRY = "countermand.feed-entry"
BLOCK = "countermand.block"
PRESENCE = "countermand.presence"

# Activities.
ATTEND = "countermand.attend"
RENEW = "countermand.renew"
STOP = "countermand.stop"
TELL = "countermand.tell"
COLLECT = "countermand.collect"
CANCEL_SELF = "countermand.cancel-self"
STOW = "countermand.stow"
FILE_CLAIM = "countermand.file-claim"
HAS_CLOSED = "countermand.has-closed"
HOLD_UNDOS = "countermand.hold-undos"
IS_CLEAN = "countermand.is-clean"
FIND_HOST = "countermand.find-host"
FIND_EXECUTION = "countermand.find-execution"
INHERIT = "countermand.inherit"
LOOK_IN = "countermand.look-in"
FIND_ORPHANS = "countermand.find-orphans"
READ_CUT_OFF = "countermand.read-cut-off"
START_RESUMED = "countermand.start-resumed"
READ_RESUMED = "countermand.read-resumed"
JOIN_CONVERSATION = "countermand.join-conversation"
MAKE_WAY = "countermand.make-way"
READ_EARLIER = "countermand.read-earlier"
PLAN_REWIND = "countermand.plan-rewind"
UNDO_TURN = "countermand.undo-turn"
CHECK_WORKFLOW = "countermand.check-workflow"
CHECK_ATTEMPTS = "countermand.check-attempts"
FIND_WORKERS = "countermand.find-workers"
ENDED_ATTEMPTS = "countermand.ended-attempts"
IS_GONE = "countermand.is-gone"
CHECK_BLOCKS = "countermand.check-blocks"
CANCEL_MATCHING = "countermand.cancel-matching"
LIST_WATCHES = "countermand.list-leases"
END_WATCHES = "countermand.end-leases"
"""Like LIST_WATCHES and LIVENESS, it is only in the histories of 0.2.0."""
AWAIT_NEWS = "countermand.await-news"
POST_NEWS = "countermand.post-news"
DELIVER = "countermand.deliver"
RUN_EFFECT = "countermand.run-effect"
FANOUT_CHECK = "countermand.fanout-check"
FANOUT_UNDO = "countermand.fanout-undo"

# A key in the data of a namespace that ends with its local server.
TEMPORARY = "countermand.temporary"

# How the id of an overrun starts, if it is of an undo.
UNDO_ATTEMPT = "undo/"

# The attribute that an `@effect` function has.
EFFECT_MARK = "__countermand_effect__"

# Headers.
STEP = "countermand.step"
REPEATS = "countermand.repeats"
"""On an activity whose arguments may mostly repeat those of earlier ones."""

# The ids of artifacts, or how they start.
EMITTED = "emitted/"
"""From a step's code."""
REASONING = "countermand.reasoning/"
LOOP = "countermand.loop/"
"""The record of a model's loop, which no Outcome shows as it stands."""
STREAMED = "countermand.streamed"
"""What an agent said as it worked. It stands in for an answer that never came."""

# Patches. Each change to what workflow code commands has an id of its own.
PATCH = "countermand.0.2"
"""The one marker that histories have for all the changes whose ids begin with it."""
RAW_CALLS_PATCH = f"{PATCH}.raw-calls"
ATTEMPTS_PATCH = f"{PATCH}.attempts"
SHORT_IDS_PATCH = f"{PATCH}.short-ids"
FEED_PATCH = f"{PATCH}.feed"
OVERLAP_PATCH = f"{PATCH}.overlap"
LOSERS_PATCH = f"{PATCH}.losers"
MERGE_PATCH = f"{PATCH}.merge"
UNAWAITED_PATCH = f"{PATCH}.unawaited"
UPDATES_PATCH = f"{PATCH}.updates"
NEW_HISTORY_PATCH = f"{PATCH}.new-history"
PAGES_PATCH = f"{PATCH}.pages"
ANSWER_PATCH = f"{PATCH}.answer"
CANCEL_FIRST_PATCH = f"{PATCH}.cancel-first"
JOB_PATCH = f"{PATCH}.job"
SEARCH_PATCH = "countermand.search-attributes"
RESET_PATCH = "countermand.reset"
FIRST_TASK_RESET_PATCH = "countermand.first-task-reset"
BLOCK_CHECK_PATCH = "countermand.block-check"
LOCAL_ACTIVITY_PATCH = "countermand.local-activity"
EXECUTION_PATCH = "countermand.execution"
LAST_WATCHER_PATCH = "countermand.last-watcher"
UNSEEN_PATCH = "countermand.unseen-attempt"
TRACE_PATCH = "countermand.trace-attempts"
UNTAKEN_PATCH = "countermand.untaken-step"
ADOPT_PATCH = "countermand.adopt-by-default"
ATTEMPTED_PATCH = "countermand.attempted"
UNDO_RETRY_PATCH = "countermand.undo-retry"
OVERRUN_PATCH = "countermand.overrun"
SUPERSEDED_PATCH = "countermand.hold-superseded"
ORPHANED_CHILD_PATCH = "countermand.orphaned-child"
LOOP_RECORD_PATCH = "countermand.loop-record"
FAILED_VALUE_PATCH = "countermand.failed-value"
OMIT_PATCH = "countermand.omit"
SMALL_MEMO_PATCH = "countermand.small-memo"
LEFT_ATTEMPTS_PATCH = "countermand.left-attempts"

IsOn = Callable[[str], bool]
"""Whether the change with this id applies. Only in a replay of older code is that ever false."""


def all_on(patch: str) -> bool:
    return True


# Workflows of our own. No delegation's name may start with the prefix.
PREFIX = "countermand."
CATALOG = "countermand.catalog"
SUPERSEDE = "countermand.supersede"
CONVERSATION = "countermand.conversation"
REWIND = "countermand.rewind"
WITHDRAWN = "countermand.withdrawn"
FOLLOW_UP = "countermand.follow-up"
FOLLOW_UP_INDEX = "countermand.follow-ups"
SWEEP = "countermand.sweep"
STOP_STRANDED = "countermand.stop-stranded"
WEBHOOK = "countermand.webhook"
VIEWERS = "countermand.viewers"
FEED = "countermand.feed"
BLOCKS = "countermand.blocks"
BULK_CANCEL = "countermand.bulk-cancel"
COURIER = "countermand.courier"
LISTING_MARKER = "countermand.listing-marker"
LIVENESS = "countermand.liveness"
VALUE = "countermand.value"

# Failure types.
NO_EFFECT = "NoEffect"
NO_EFFECT_THIS_ATTEMPT = "NoEffectThisAttempt"
TIMED_OUT = "TemporalTimeout:StartToClose"
"""The worker ended the attempt. A retry policy knows Temporal's own time-out by the same name."""
OVERRAN = "countermand.Overran"
"""An attempt may be running still, and no worker will see it end."""
STILL_RUNNING = "countermand.StillRunning"
"""The worker could not end an attempt at an undo, and will say when it has ended."""
STOPPED = "countermand.Stopped"
"""The worker ended the attempt, because the feed named its run."""
NOT_BEGUN = "countermand.NotBegun"
"""The same, before a first attempt had begun."""
WOULD_FIT = "WouldFit"
TOO_LATE = "TooLate"
DELEGATION_FAILED = "DelegationFailed"

_EXECUTION_BYTES = 36
_SCHEDULE_ID_BYTES = 200
"""Temporal builds longer ids on a schedule's."""


def fitted(id: str, size: int = limits.DERIVED_ID_BYTES) -> str:
    """`id` if it takes no more than `size` bytes, and otherwise its start and a hash of it."""
    encoded = id.encode()
    if len(encoded) <= size:
        return id
    digest = hashlib.sha256(encoded).hexdigest()[:24]
    return f"{encoded[: size - len(digest) - 1].decode(errors='ignore')}~{digest}"


def control_queue(task_queue: str) -> str:
    """Where stops run, so that they never wait for a work slot."""
    return f"{task_queue}.control"


def watch_queue(task_queue: str) -> str:
    """Where agents are sent to and watched, which holds a slot for as long as they work."""
    return f"{task_queue}.watch"


def host_queue(task_queue: str, host: str | None, version: str | None = None) -> str:
    """The part of a queue that only the workers of one host serve, or of one version there."""
    if host is None:
        return task_queue
    return fitted(f"{task_queue}@{host}" + (f"/{version}" if version else ""))


def holder_queue(task_queue: str, worker: str) -> str:
    """One worker's own, for work whose only handle is that worker's connection."""
    return fitted(f"{task_queue}.worker.{worker}")


def undo_id(key: str) -> str:
    """The activity id of an undo, which is also what `step_key()` gives inside it."""
    return f"{key}.undo"


def catalog_id(task_queue: str) -> str:
    return fitted(f"{CATALOG}/{task_queue}")


def sweep_id(task_queue: str) -> str:
    return fitted(f"{SWEEP}/{task_queue}", _SCHEDULE_ID_BYTES)


def follow_up_id(run: str, execution: str) -> str:
    """`execution` is Temporal's run id: a follow-up may outlast the retention of its run's id."""
    start = fitted(f"{FOLLOW_UP}/{run}", limits.DERIVED_ID_BYTES - _EXECUTION_BYTES - 1)
    return f"{start}/{execution}"


def long_follow_up_id(run: str, execution: str) -> str:
    """What 0.1.0 called a follow-up. It differs from `follow_up_id` only if it does not fit."""
    return f"{FOLLOW_UP}/{run}/{execution}"


def follow_up_index_id(run: str) -> str:
    """It is the same whether `run` is whole, or shortened as in a follow-up's id."""
    return follow_up_id(run, "").replace(FOLLOW_UP, FOLLOW_UP_INDEX, 1).removesuffix("/")


def follow_up_index_queue(task_queue: str) -> str:
    """No worker polls it."""
    return fitted(f"{FOLLOW_UP_INDEX}/{task_queue}")


def feed_id(task_queue: str) -> str:
    """Also the name of the feed's task queue, which no worker polls."""
    return fitted(f"{FEED}/{task_queue}")


def blocks_id(task_queue: str) -> str:
    return fitted(f"{BLOCKS}/{task_queue}")


def blocks_copy_id(task_queue: str) -> str:
    return fitted(f"{BLOCKS}/{task_queue}", _SCHEDULE_ID_BYTES)


def stop_stranded_id(execution: str) -> str:
    return f"{STOP_STRANDED}/{execution}"


def keyed_id(workflow: str, delegation: str, principal: str | None, key: str) -> str:
    """That of the workflow which hands a supersede key, or a conversation, from run to run."""
    digest = hashlib.sha256(repr((delegation, principal, key)).encode()).hexdigest()
    return f"{workflow}/{digest[:32]}"


def check_name(name: object, slashes: bool = False) -> str:
    if not (
        isinstance(name, str)
        and 0 < len(name) <= limits.NAME_LENGTH
        and name.isprintable()
        and (slashes or "/" not in name)
    ):
        raise UsageError(
            f"{clip(repr(name), 120)} cannot be a name: use 1 to {limits.NAME_LENGTH} printable "
            "characters" + ("" if slashes else " and no '/'")
        )
    return name
