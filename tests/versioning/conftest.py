from tests.versioning.deployments import deployment  # noqa: F401
