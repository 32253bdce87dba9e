"""Runs that go one at a time and share their messages, and the rewinding of them.

One small workflow for each conversation keeps the order, and no messages. Each run gets a copy of
all earlier turns as it begins, so the next one has only that copy and that run to read.
"""
