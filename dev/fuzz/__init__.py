"""Feeds spoilt bytes to each parser that Countermand has, under caps on time and memory."""
