# Temporal's dynamic config. By default each level of a tree can wait up to 50 ms for its turn.
history.transferProcessorMaxPollRPS:
  - value: 2000
