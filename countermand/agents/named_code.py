"""Imports the user's code that a setting names."""

import importlib
import os
import sys
from typing import Any

from countermand.model.errors import ConfigError


def import_named(setting: str, target: str) -> Any:
    """`target` is `module:name`. An error is named but not quoted, for it may hold a secret."""
    module, _, name = target.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(
            f"{setting}: loading {target} raised {type(error).__name__}; "
            "check that it can be imported from the worker's folder"
        ) from None
