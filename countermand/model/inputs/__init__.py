"""Checks what people type: lengths of time, labels, URLs, and the keys of an input."""
