"""What the protocols share.

agent             joins the next three into an `Agent`
remote            the operations that a protocol supplies: send, get, cancel and find
following         sends a message, and follows its task to an end or a question
stopping          cancels a task, and reads it back until it has ended
endings           the last report of either
output, answer    a task's output, once and in order, and which of it is the answer
"""
