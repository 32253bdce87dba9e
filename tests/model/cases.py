"""Hypothesis as these tests use it: the same cases on every run, and no timing."""

import os

from hypothesis import HealthCheck, Phase, settings

# PROPERTY_SCALE=20 tries twenty times as many.
_SCALE = float(os.environ.get("PROPERTY_SCALE", 1))


def cases(count):
    return settings(
        max_examples=int(count * _SCALE),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )


class Tape:
    """Choices read from bytes, so that a case is one draw. Past its end, each is the first."""

    def __init__(self, content):
        self._content = content
        self._at = 0

    def one(self, *options):
        self._at += 1
        byte = self._content[self._at - 1] if self._at <= len(self._content) else 0
        return options[byte % len(options)]

    def once_in(self, times):
        return self.one(*range(times)) == times - 1
