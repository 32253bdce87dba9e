"""docker-compose.yml, with no container engine: Compose reads it, and our services run locally."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from countermand.ops.local_server import free_port
from tests.support.fleet import ROOT, eventually
from tests.support.server import PRODUCTION

pytestmark = pytest.mark.timeout(600)
TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def services(program):
    done = subprocess.run(
        [program("docker-compose=5.5.1", "docker-compose"), "config", "--format", "json"],
        cwd=ROOT,
        env=os.environ | {"GATEWAY_TOKEN": TOKEN, "OTEL_SDK_DISABLED": "true"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_ports_are_on_loopback_and_the_image_has_what_it_copies(services):
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }
    dockerfile = (ROOT / "Dockerfile").read_text()
    copied = [
        path for line in re.findall("^COPY (.*) \\S+$", dockerfile, re.M) for path in line.split()
    ]
    assert "worker.py" in copied and all((ROOT / path).exists() for path in copied)
    assert re.findall("^USER (.*)", dockerfile, re.M) == ["countermand"]


def test_the_server_has_the_version_and_the_id_limit_of_the_tests(services):
    settings = YAML(typ="safe").load(ROOT / "deploy/temporal.yaml")
    assert f"limit.maxIDLength={settings['limit.maxIDLength'][0]['value']}" in PRODUCTION
    [tag] = {
        services[name]["image"].partition(":")[2] for name in ("temporal", "schema", "namespace")
    }
    assert tuple(map(int, tag.split(".")[:2])) >= (1, 31)


async def test_our_services_run_from_their_commands_and_environment(services, temporal, tmp_path):
    ports = {port: free_port() for port in ("8080", "9001", "9002", "9003", "9100")}

    def local(text):
        """Containers' names and ports become free ports on loopback."""
        text = text.replace("temporal:7233", temporal.address).replace("/data", str(tmp_path))
        text = re.sub(r"0\.0\.0\.0|(?<=//)[a-z]+(?=:\d)", "127.0.0.1", text)
        text = text.replace("deploy/countermand.yaml", str(tmp_path / "config.yaml"))
        return re.sub(r"\b(8080|9\d\d\d)\b", lambda port: str(ports[port[0]]), text)

    async def start(command, environment, **options):
        return await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name(command[0]),
            *command[1:],
            cwd=ROOT,
            env=os.environ | environment,
            **options,
        )

    async def passes(check):
        return await (await start(check, {}, stderr=subprocess.DEVNULL)).wait() == 0

    (tmp_path / "config.yaml").write_text(local((ROOT / "deploy/countermand.yaml").read_text()))
    async with contextlib.AsyncExitStack() as stack:
        checks, running = [], {}
        for name, service in services.items():
            for replica in range(
                service.get("deploy", {}).get("replicas", 1) * ("build" in service)
            ):
                ports["9464"] = free_port()
                environment = {k: local(v) for k, v in service.get("environment", {}).items()}
                process = await start([*map(local, service["command"])], environment)
                stack.push_async_callback(process.wait)
                stack.callback(lambda p=process: p.returncode is None and p.kill())
                running[name, replica] = process
                checks.append([*map(local, service["healthcheck"]["test"][1:])])
        for check in checks:
            await eventually(lambda check=check: passes(check), 120)

        http = await stack.enter_async_context(
            httpx.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        )

        async def call(method, **params):
            body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            reply = await http.post(local("http://gateway:8080/a2a/agents/trip"), json=body)
            return reply.json()["result"]

        async def reads(state):
            return (await call("tasks/get", id=task["id"]))["status"]["state"] == state

        async def balance():
            return (await http.get(local("http://bank:9100/balance"))).json()["balance"]

        order = {"email": "a@example.com", "flight": "out", "stay": "inn", "price": "640"}
        message = {"role": "user", "messageId": "m1", "parts": [{"kind": "data", "data": order}]}
        task = await call("message/send", message=message, configuration={"blocking": False})
        await eventually(lambda: reads("input-required"))
        assert await balance() == "640"
        running["worker", 0].terminate()
        assert await running["worker", 0].wait() == 0
        await call("tasks/cancel", id=task["id"])
        await eventually(lambda: reads("canceled"))
        assert await balance() == "0"
