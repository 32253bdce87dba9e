"""The settings of the tests' Temporal."""

# Where a server in production is stricter than the dev server. Its cache of attributes is on too.
PRODUCTION = (
    "limit.maxIDLength=255",
    "frontend.namespaceCount=1200",
    "frontend.namespaceRPS.visibility=10",
    # The listing takes in changes once a second, as Elasticsearch does.
    "history.visibilityProcessorMaxPollRPS=1",
    "history.visibilityTaskBatchSize=5000",
)
# Temporal deletes a workflow only once these have passed its closing. By default they take 30 s.
QUICK_DELETES = tuple(
    f'history.{queue}ProcessorUpdateAckInterval="200ms"' for queue in ("transfer", "visibility")
)


def arguments(*settings):
    """For `local_temporal`: production's settings, and these over them."""
    latest = {each.partition("=")[0]: each for each in (*PRODUCTION, *settings)}
    return [word for each in latest.values() for word in ("--dynamic-config-value", each)]
