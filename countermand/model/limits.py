"""The limits on one run. Each leaves room to wind down inside Temporal's own."""

MIB = 1024 * 1024

LIVE = 1500
"""Steps and children under way at once in one workflow. Temporal wedges at 2,000."""
MEMBERS = 10_000
"""Members of one gather, race or quorum."""
UNDOS = 20
"""Undos that one wind-down runs at once."""
DEPTH = 32
"""Levels of child delegations below the root."""
NAME_LENGTH = 100
NESTING = 64
"""Levels of lists and objects in one value."""
ID_BYTES = 900
"""A run's id. Temporal allows 1,000 unless the server says less."""
DERIVED_ID_BYTES = 255
"""An id that we build from another. Every server takes this much, those on SQL included."""
SOURCE_BYTES = 100 * MIB
"""The output of one agent, or all that one scope emits."""
OUTPUT_BYTES = 256 * MIB
"""The output that one workflow holds. A child delegation's large parts do not count."""
INLINE_BYTES = 128 * 1024
"""A larger value goes to the store."""
MEMO_BYTES = 36 * 1024
"""What a run leaves in its memo. With a codec, and all that its start gave, it must fit 64 KiB."""
REPEATING_BYTES = 8 * 1024
SEGMENTED_BYTES = 32 * MIB
"""Between these two, a conversation is stored in segments, which its later turns share."""
PAYLOAD_BYTES = 2 * MIB - 1024
"""The most that Temporal takes in one payload."""
FACTS_BYTES = 3 * MIB // 2
"""Ids never go to the store, so a message of ids may take this much."""
HISTORY_EVENTS = 45_000
HISTORY_BYTES = 20 * MIB
LAST_EVENTS = 48_000
LAST_BYTES = 40 * MIB
"""Past either of these, a wind-down goes on in a new history. Temporal ends one at 51,200 or 50."""
CARRIED = 25_000
"""Steps and children that a run may carry into a new history."""
SIGNALS = 9_000
UPDATES = 1_900
"""Answers to one workflow. Temporal refuses the 2,001st, and the question would wait for ever."""
TASK_BYTES = 3 * MIB // 2
"""Arguments sent from one workflow task. Its whole reply must fit gRPC's 4 MiB."""
ATTEMPT_SLACK = 2.0
"""Seconds that a worker has to end an attempt past its time-out, before Temporal gives it up."""
STORE_WAIT = 120.0
"""Seconds that a worker gives a missing file to come back, before a run goes on without it."""
BLOCK_DELAY = 2.5
"""Seconds for which a worker relies on the blocks that it last read."""
HOST_WAIT = 120
"""Seconds that work pinned to a host waits for one of its workers."""


def flush_interval(flushes: int) -> float:
    """Seconds for which output is gathered before it enters a run's history.

    It doubles every 200 flushes, so that an agent that streams for days cannot fill the history.
    """
    return float(0.25 * 2 ** min(flushes // 200, 14))
