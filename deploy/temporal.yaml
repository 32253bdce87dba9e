# Temporal's dynamic config. By default each level of a tree can wait up to 50 ms for its turn.
history.transferProcessorMaxPollRPS:
  - value: 2000
# Each principal's runs get their turn. By default Temporal takes no notice of fairness keys.
matching.enableFairness:
  - value: true
# So that tasks which were waiting when that was turned on are not left behind.
matching.enableMigration:
  - value: true
# PostgreSQL holds no longer id. By default Temporal takes one, and then fails to store it.
limit.maxIDLength:
  - value: 255
