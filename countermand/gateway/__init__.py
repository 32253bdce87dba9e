"""Countermand as a server for other programs. It is only a client of Temporal.

Each protocol has a folder, which translates it. What they share lies here:

    app          the HTTP server: paths, limits, and who may pass (`auth`, `signing_keys`)
    bodies       reading a request's body within its limits
    cors         what a page of another origin needs
    stdio        the streams of a server that its client has started
    callers      who is asking, and what they may be told of an error
    delegations  which are offered, and what input each takes
    runs         starting, finding, reading and cancelling a caller's run
    orders       undoing a caller's run later, and resuming it within what a start may have
    questions    a run's questions as forms, and which only a person may answer
    verdicts     an Outcome in words
"""
