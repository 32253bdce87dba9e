"""A job service. An adapter calls it over REST, and it is also an A2A agent like fasta2a, which
takes the answer to a question as a new task.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from countermand.testing.loopback import Loopback
from dev.chaos.world.work import Work

MANNERS = ("brisk", "fails", "drops-reply", "endless", "endless-deaf")
A2A_MANNERS = ("asks", "asks-drops-reply")
_LASTS = {"brisk": 0.2, "fails": 0.2, "drops-reply": 0.5, "answer": 0.2, "lost-answer": 40}


@dataclass
class Job:
    work: Work
    manner: str
    state: str = "working"
    cancelled: bool = False

    def end(self, state: str) -> None:
        if self.work.goes_on:
            self.state = state
            self.work.end(completed=state == "completed")


class JobService(Loopback):
    def __init__(self, log: list[Work]) -> None:
        super().__init__(self._answer)
        self.jobs: dict[str, Job] = {}
        self._keys: dict[str, str] = {}
        self._log = log

    def _begin(self, label: str, manner: str) -> str:
        id = f"job-{len(self.jobs)}"
        job = self.jobs[id] = Job(Work(label, id, text="so far"), manner)
        self._log.append(job.work)
        if manner in _LASTS:
            end = "failed" if manner == "fails" else "completed"
            asyncio.get_running_loop().call_later(_LASTS[manner], job.end, end)
        return id

    def _cancel(self, job: Job) -> None:
        job.cancelled = job.work.was_told = True
        if job.manner != "endless-deaf":
            job.end("canceled")

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await request.json()
        except (ClientDisconnect, ValueError):
            return await Response(status_code=404)(scope, receive, send)
        reply = self._a2a(body) if request.url.path == "/a2a" else self._rest(request, body)
        return await JSONResponse(reply, 504 if reply is None else 200)(scope, receive, send)

    def _rest(self, request: Request, body: dict[str, str]) -> dict[str, Any] | None:
        if request.method == "POST":
            id = self._keys[body["key"]] = self._begin(*body["order"].split())
            return None if self.jobs[id].manner == "drops-reply" else {"id": id}
        if "key" in body:
            return {"id": self._keys.get(body["key"])}
        job = self.jobs[request.url.path.rpartition("/")[2]]
        if request.method == "DELETE":
            self._cancel(job)
        return {"state": job.state, "text": job.work.text}

    def _a2a(self, call: dict[str, Any]) -> dict[str, Any] | None:
        params, reply = call["params"], {"jsonrpc": "2.0", "id": call["id"]}
        if call["method"] == "ListTasks":
            return reply | {"error": {"code": -32004, "message": "it cannot list tasks"}}
        if call["method"] != "SendMessage":
            if call["method"] == "CancelTask":
                self._cancel(self.jobs[params["id"]])
            return reply | {"result": self._task(params["id"])}
        if (asked := self.jobs.get(params["message"].get("taskId"))) is None:
            id = self._begin(*params["message"]["parts"][0]["text"].split())
            self.jobs[id].state = "input_required"
        elif asked.manner == "asks-drops-reply":
            asked.manner = "asks"
            self._begin(asked.work.label, "lost-answer")
            return None
        else:
            id = self._begin(asked.work.label, "answer")
            asked.end("completed")
        return reply | {"result": {"task": self._task(id)}}

    def _task(self, id: str) -> dict[str, Any]:
        job = self.jobs[id]
        status = {"state": f"TASK_STATE_{job.state.upper()}"}
        artifact = {"artifactId": "a", "name": "result", "parts": [{"text": job.work.text}]}
        return {"id": id, "contextId": job.work.label, "status": status, "artifacts": [artifact]}
