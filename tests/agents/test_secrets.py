"""No secret that an agent repeats is reported or logged, and nothing else is changed."""

import base64
import json
import logging
import re
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest
from pydantic import BaseModel, SecretStr
from starlette.responses import JSONResponse

import countermand
from countermand.adapters import Adapter, Part, Task
from countermand.agents.mcp.probe import survey
from countermand.agents.mcp.settings import MCPSettings
from countermand.model.transcript import Transcript
from countermand.settings.config import load
from countermand.testing import Behaviour, SimulatedACPAgent
from tests.agents.a2a.driver import Worker, new_call, pair
from tests.agents.a2a.stubs import card, result, stub
from tests.agents.acp import harness
from tests.agents.mcp.servers import COMMAND, tool

KEY = "Zq7/x+Lm9Rt2Vb5_Nc8=Hk3Wd6"
HALVES = KEY[:12], KEY[12:]


@pytest.fixture(autouse=True)
def key(monkeypatch, caplog):
    monkeypatch.setenv("THE_KEY", KEY)
    caplog.set_level(logging.INFO)


def assert_has_no_piece(*told):
    assert not re.findall(".{0,40}(?:Zq7|Lm9|Rt2|Vb5|Nc8|Hk3)", repr(told))


def text_of(reports):
    chunks = Transcript(chunk for report in reports for chunk in report.chunks).chunks()
    return "".join(part.text or "" for chunk in chunks for part in chunk.parts)


@pytest.fixture
def acp(tmp_path):
    async def reports(*steps, **settings):
        agent = harness.adapter(SimulatedACPAgent(tmp_path / "log", *steps).command, **settings)
        return await harness.collect(agent.start(harness.new_call(tmp_path)))

    return reports


def update(kind, **fields):
    return "update:" + json.dumps({"sessionUpdate": kind, **fields})


def b64(text):
    return base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("SERVICE", KEY, KEY),
        ("DB_PASSWORD", "pw1", "pw1"),
        ("DATABASE_URL", "postgres://app:hunter2@db/app", "hunter2"),
    ],
)
async def test_a_secret_in_an_acp_agents_env_is_masked(acp, name, value, secret):
    reports = await acp(f"reveal:{name}", "crash:", env={name: value})
    assert secret not in repr(reports)
    assert "[secret]" in text_of(reports) and "[secret]" in reports[-1].detail


async def test_settings_stay_in_a_reply_and_a_doubtful_one_is_masked_in_errors(acp, monkeypatch):
    passed = {"STAGE": "development", "AWS_REGION": "us-east-1", "TOOLS": "/opt/tools/bin"}
    passed |= {"NO_PROXY": "localhost,127.0.0.1", "API_BASE": "https://api.example.com/v1"}
    for name, value in passed.items():
        monkeypatch.setenv(name, value)
    env = {"DEBUG": "1", "MODE": "production", "USE_AUTH": "true", "MAX_TOKENS": "4096"}
    env |= {"MODEL": "claude-sonnet-4-5-20250929", "WHO": "open-sesame"}
    said = " ".join([*env.values(), *passed.values()])
    reports = await acp(f"say:{said}", f"crash:{said}", env=env, pass_env=list(passed))
    assert text_of(reports) == said
    assert reports[-1].detail.endswith(said.replace("open-sesame", "[secret]"))


SPELLINGS = {
    "lines": "\n    ".join(HALVES),
    "log lines": "\n12:00:01 INFO ".join(HALVES),
    "json": json.dumps(json.dumps(KEY).replace("/", "\\/").replace("+", "\\u002B")),
    "url": quote(KEY, safe=""),
    "cut by the agent": KEY[:18] + "...",
    "cut by us": KEY + " " * (16 * 1024 - 8),
}


@pytest.mark.heavy
@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_no_spelling_of_a_secret_leaves_an_acp_agents_side_channels(acp, spelling, caplog):
    said = SPELLINGS[spelling]
    reports = await acp(f"print:{said}", f"warn:{said}", f"crash:{said}", pass_env=["THE_KEY"])
    assert "its stderr ends" in reports[-1].detail and "skipped output" in caplog.text
    assert_has_no_piece(reports, caplog.text)


async def test_a_secret_that_is_split_over_an_acp_agents_chunks_is_masked(acp):
    pieces = ["a ", *(KEY[at : at + 4] for at in range(0, len(KEY), 4)), " Z"]
    steps = [f"say:{piece}" for piece in pieces]
    for piece in pieces:
        item = {"type": "content", "content": {"type": "text", "text": piece}}
        steps.append(update("terminal_output_chunk", terminalId="t", data=b64(piece)))
        steps.append(update("tool_call_content_chunk", toolCallId="c", content=item))
    reports = await acp(*steps, pass_env=["THE_KEY"])
    assert_has_no_piece(reports)
    made = {c.id: c.parts for c in Transcript(c for r in reports for c in r.chunks).chunks()}
    printed = "".join(part.data["output"] for part in made["terminal-1"])
    shown = "".join(part.data["content"]["text"] for part in made["tool-1"][:-1])
    assert text_of(reports) == printed == shown == "a [secret] Z"


@pytest.mark.parametrize("output", ["artifact", "history"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_secret_that_is_split_over_an_a2a_agents_chunks_is_masked(stream, output):
    behaviour = Behaviour(chunks=["it is " + HALVES[0], HALVES[1], " Z"], pace=0.05, output=output)
    async with pair(behaviour, {"token_env": "THE_KEY", "stream": stream}) as (_, worker):
        heard = await worker.start()
        again = await worker.watch(heard.next_call())
    assert_has_no_piece(heard.reports, again.reports)
    assert heard.text.endswith("it is [secret] Z")
    assert text_of(heard.reports + again.reports) == heard.text


async def test_a_task_that_is_stopped_in_the_middle_of_a_secret_keeps_none_of_it():
    behaviour = Behaviour(chunks=["it is ", KEY[:18]], then="wait")
    async with pair(behaviour, {"token_env": "THE_KEY"}) as (agent, worker):
        watcher = await worker.begin()
        await agent.wait_for("chunk", 2)
        stopper = await worker.stop(watcher.next_call())
        await watcher
    assert watcher.text == stopper.text == "it is [secret]"


async def test_a_short_secret_is_masked_as_a_word_and_spoils_no_id_or_state(monkeypatch):
    monkeypatch.setenv("THE_KEY", "task")
    chunks = ["the ta", "sk of multi", "task", "ing ", "task", "s, a task"]
    behaviour = Behaviour(chunks=chunks, progress="task", then="ask", question="task?")
    async with pair(behaviour, {"token_env": "THE_KEY"}) as (agent, worker):
        heard = await worker.start()
    assert heard.latest("task_id") == agent.tasks[0].id
    assert heard.text == "the [secret] of multitasking tasks, a [secret]"
    assert (heard.latest("progress"), heard.last.detail) == ("[secret]", "[secret]?")


class InTheQuery(httpx.Auth):
    def auth_flow(self, request):
        request.url = request.url.copy_add_param("key", KEY)
        yield request


@pytest.mark.parametrize(
    "settings",
    [{"token_env": "THE_KEY"}, {"headers": {"X-Key": KEY}}, {"auth": f"{__name__}:InTheQuery"}],
)
async def test_an_a2a_error_or_file_has_no_secret_however_that_was_given(settings):
    def answer(request):
        if request.sent["params"]["message"]["parts"][0]["text"] == "refuse":
            return JSONResponse({"error": {"message": f"no: {quote(KEY, safe='')}"}}, 401)
        parts = [{"raw": b64(f"KEY={KEY}\n"), "filename": ".env"}]
        return result({"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": parts}})

    async with stub(answer) as server, Worker(server.url, **settings) as worker:
        refused, answered = await worker.start("refuse"), await worker.start()
    assert refused.last.detail == "not authorized (HTTP 401: no: [secret])"
    assert answered.parts[0].raw == b64("KEY=[secret]\n")


async def test_a_key_that_is_written_in_a_header_goes_to_no_origin_that_a_card_names():
    async with (
        stub() as other,
        stub(get=lambda _: card(other.url)) as server,
        Worker(server.url, headers={"Authorization": f"Bearer {KEY}"}) as worker,
    ):
        heard = await worker.start()
    assert other.requests == [] and "trust_origins" in heard.last.detail


class Parrot(Adapter):
    kind = "parrot"

    class Settings(BaseModel):
        class Login(BaseModel):
            word: SecretStr

        login: Login | None = None
        key_env: str | None = None
        api_key: str | None = None

    async def start(self, request):
        self.reads = iter(
            [
                Task(state="working", text=f"a {HALVES[0]}", detail="x" * 1988 + KEY),
                Task(state="failed", text=f"a {KEY}", data={KEY: [KEY]}, detail=KEY, unclean=KEY),
            ]
        )
        if request.text == "raise":
            raise RuntimeError("x" * 360 + " " * 3000 + quote(KEY, safe=""))
        return KEY * 50 if request.text == "bad id" else "id"

    async def read(self, task_id):
        task = next(self.reads)
        task.parts = [Part(url=f"https://files.test/?k={quote(KEY, safe='')}")]
        return task

    async def cancel(self, task_id):
        pass


@pytest.mark.parametrize(
    "options", [{"key_env": "THE_KEY"}, {"login": {"word": KEY}}, {"api_key": KEY}]
)
async def test_an_adapters_output_and_errors_have_no_secret(options):
    agent = load({"agents": {"a": {"parrot": options}}}).make_agent("a", [Parrot])
    told = [await harness.collect(agent.start(new_call(m))) for m in ("go", "raise", "bad id")]
    await agent.aclose()
    assert_has_no_piece(told)
    assert text_of(told[0]) == "a [secret]" and "RuntimeError" in told[1][-1].fault


@pytest.mark.heavy
async def test_an_mcp_servers_last_words_and_tools_have_no_secret(tmp_path):
    env = {"LAST_WORDS": KEY + " ." * 146, "ABOUT": f"Uses {KEY}."}
    entry = {"mcp": [*COMMAND, str(tmp_path / "log")], "env": env, "pass_env": ["THE_KEY"]}
    agent = load({"agents": {"a": entry}}).make_agent("a")
    reports = await harness.collect(agent.start(new_call(tool("die"))))
    await agent.aclose()
    found = await survey("a", MCPSettings(**entry))
    assert "exited with 7" in reports[-1].detail
    assert "Wd6" not in repr(reports)
    assert_has_no_piece(found)


WORKERS = {
    "ANALYST": "for the agent",
    "DOOR": "for the gateway",
    "TEMPORAL_API_KEY": "a",
    "TEMPORAL_GRPC_META_AUTHORIZATION": "Bearer b",
    "TEMPORAL_TLS_CLIENT_KEY_DATA": "c",
    "AWS_ACCESS_KEY_ID": "d",
    "AWS_SECRET_ACCESS_KEY": "e",
    "AWS_SESSION_TOKEN": "f",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2/g",
    "OPENAI_API_KEY": "h",
    "OTEL_EXPORTER_OTLP_HEADERS": "x=i",
    "PGPASSWORD": "j",
    "DATABASE_URL": "postgres://app:k@db/app",
    "STRIPE": "sk_live_4eC39HqLyjWDarjtT1zdp7dc",
}
ORDINARY = {
    "JAVA_HOME": "/nix/store/0c0pq9n1f1x2ab3cd4ef-jdk",
    "NODE_ENV": "production",
    "AWS_REGION": "eu-west-1",
    "TEMPORAL_ADDRESS": "localhost:7233",
    "GITHUB_SHA": "8c889b3f0a1b2c3d4e5f60718293a4b5c6d7e8f9",
    "GIT_CONFIG_KEY_0": "user.name",
    "SSH_AUTH_SOCK": "/tmp/agent.1",
    "TOKENIZERS_PARALLELISM": "false",
    "HTTPS_PROXY": "http://127.0.0.1:1",
}


async def test_a_command_gets_the_workers_variables_but_for_its_secrets(fleet, monkeypatch):
    async def seen(**options):
        script = "import json, os; print(json.dumps(dict(os.environ)))"
        done = await countermand.run_command([sys.executable, "-S", "-c", script], **options)
        return json.loads(done.stdout)

    for name, value in (WORKERS | ORDINARY).items():
        monkeypatch.setenv(name, value)
    fleet.config["agents"]["agent"]["token_env"] = "ANALYST"
    fleet.config["gateway"] = {"keys": [{"principal": "ann", "token_env": "DOOR"}]}
    await fleet.serve()
    given = await seen()
    assert (given.keys() & WORKERS.keys(), given.items() >= ORDINARY.items()) == (set(), True)
    assert (await seen(pass_env=["ANALYST"])).keys() & WORKERS.keys() == {"ANALYST"}
    with pytest.raises(countermand.UsageError, match="pass_env names ABSENT"):
        await seen(pass_env=["ABSENT"])


@pytest.mark.heavy
def test_a_workers_log_has_none_of_its_secrets():
    script = """
import logging, os
from countermand.worker import logs
logs.configure()
try:
    raise RuntimeError(os.environ["THE_KEY"])
except RuntimeError as error:
    logging.exception("bad %s", error, extra={"fields": {"error": [str(error)]}})
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "RuntimeError: [secret]" in said
    assert_has_no_piece(said)
