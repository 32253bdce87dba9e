"""An adapter for the job service, and the agents' credentials."""

import os
from collections import Counter
from typing import Any

import httpx
from pydantic import BaseModel

from countermand.adapters import Adapter, NotStarted, Request, Task

_asked = Counter[str | None]()


def token(principal: str | None, labels: dict[str, str], agent: str) -> dict[str, str]:
    """The vault refuses one request in three for the principal `unlucky`."""
    _asked[principal] += 1
    if principal == "unlucky" and _asked[principal] % 3 == 0:
        raise ConnectionError
    return {"Authorization": f"Bearer {principal}"}


def worker(principal: str | None, labels: dict[str, str], agent: str) -> dict[str, str]:
    """So the MCP server knows whose call it has."""
    return {"X-Worker": str(os.getpid())}


class Jobs(Adapter):
    kind = "jobs"

    class Settings(BaseModel):
        url: str

    async def _call(self, method: str, path: str, **body: str) -> Any:
        try:
            headers = await self.credentials()
        except Exception:
            if method == "POST":
                raise NotStarted("there is no token", retry_after=0.1) from None
            raise
        async with httpx.AsyncClient(base_url=self.settings.url, verify=False) as http:
            reply = await http.request(method, path, json=body, headers=headers)
        return reply.raise_for_status().json()

    async def start(self, request: Request) -> str:
        try:
            job = await self._call("POST", "/jobs", key=request.key, order=request.text)
        except httpx.ConnectError:
            raise NotStarted("the service is down", retry_after=1) from None
        await self.read(job["id"])
        return str(job["id"])

    async def find(self, key: str) -> str | None:
        return (await self._call("GET", "/jobs", key=key)).get("id")  # type: ignore[no-any-return]

    async def read(self, task_id: str) -> Task:
        job = await self._call("GET", f"/jobs/{task_id}")
        return Task(state=job["state"], text=job["text"])

    async def cancel(self, task_id: str) -> None:
        await self._call("DELETE", f"/jobs/{task_id}")
