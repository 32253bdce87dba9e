"""Where a history of 0.1.0 needs the workflow to do as 0.1.0 did.

Each patch is asked about only at a point where the versions differ. A run that comes to no such
point has no marker, so either version's worker can take it, and an older run that comes to its
first gets the present behaviour.
"""

from temporalio import workflow

from countermand.model import names


def is_current() -> bool:
    """False if 0.1.0 has already taken this run past a point where the versions differ."""
    return workflow.patched(names.PATCH)


def derived_id(fitted: str, long: str) -> str:
    """0.1.0 did not shorten the ids that it built."""
    return fitted if fitted == long or is_current() else long


def follow_up_id(run: str, execution: str) -> str:
    return derived_id(names.follow_up_id(run, execution), names.long_follow_up_id(run, execution))
