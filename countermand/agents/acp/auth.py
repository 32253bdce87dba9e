"""The ways to sign in that an agent offers, and which of them need no person."""

import re
from dataclasses import dataclass
from typing import Self

from countermand.agents.runtime.json_values import Json, items, string
from countermand.model.errors import clip

_AUTH_REQUIRED = -32000
_API_KEY = re.compile(r"api[-_ ]?key", re.IGNORECASE)


@dataclass(frozen=True)
class AuthMethods:
    offered: tuple[str, ...] = ()
    """The ids that `authenticate` takes."""
    unattended: tuple[str, ...] = ()
    """Those that read a key from the agent's environment. Others may open a browser."""

    @classmethod
    def read(cls, hello: Json) -> Self:
        """From the reply to `initialize`."""
        methods = {
            id: method
            for method in items(hello.get("authMethods"))
            if (id := string(method.get("methodId") or method.get("id")))
            # A terminal method is a program for a person to run, and is never requested.
            and method.get("type") != "terminal"
        }
        return cls(tuple(methods), tuple(id for id in methods if _takes_a_key(id, methods[id])))

    @property
    def advice(self) -> str:
        advice = "name its key in pass_env, or log it in as the worker's user"
        if not self.offered:
            return advice
        return f"{advice}; auth_method can be one of {clip(', '.join(self.offered), 200)}"


def wants_auth(error: Json | None) -> bool:
    if error is None:
        return False
    return error.get("code") == _AUTH_REQUIRED or "authenticat" in str(error).lower()


def _takes_a_key(id: str, method: Json) -> bool:
    # The protocol has no field that says so, and agents say it in the method's name.
    return method.get("type") == "env_var" or bool(_API_KEY.search(f"{id} {method.get('name')}"))
