"""Demos, benchmarks and the slow checks. None of this is installed with the library."""
