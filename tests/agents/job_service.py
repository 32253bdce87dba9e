"""A REST job service that keeps its own log."""

import itertools

from starlette.requests import Request
from starlette.responses import JSONResponse

from countermand.testing.loopback import Loopback


class JobService(Loopback):
    """A job's text says how it behaves: "quick" is done at once, and "deaf" ignores a cancel."""

    def __init__(self):
        super().__init__(self.serve)
        self.jobs = {}
        self._ids = map(str, itertools.count(1))

    def is_working(self, id):
        return self.jobs[id]["status"] == "running"

    async def serve(self, scope, receive, send):
        request = Request(scope, receive)
        if request.method == "POST":
            job = await request.json() | {"id": next(self._ids), "output": "so far"}
            job["status"] = "done" if job["text"] == "quick" else "running"
            self.jobs[job["id"]] = job
        else:
            job = self.jobs.get(request.url.path.rpartition("/")[2])
        if job and request.method == "DELETE" and job["text"] != "deaf":
            job["status"] = "stopped" if job["status"] == "running" else job["status"]
        await JSONResponse(job, 200 if job else 404)(scope, receive, send)
