"""Features around the kernel, one folder each. The kernel imports none of them.

An add-on has up to four parts: its `rules`, its `workflow` code, and its share of the `client` and
of the `worker`. The last three subclass the kernel's hooks. `client/client.py` and
`worker/plugin.py` list them.
"""
