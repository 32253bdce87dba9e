"""Imports the user's code that a setting names."""

import os
import pkgutil
import sys
from typing import Any

from countermand.model.errors import ConfigError


def import_named(setting: str, target: str) -> Any:
    """`target` is `module:name`. An error is named but not quoted, for it may hold a secret."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(
            f"{setting}: loading {target} raised {type(error).__name__}; "
            "check that it can be imported from the worker's folder"
        ) from None
