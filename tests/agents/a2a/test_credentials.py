"""Each kind of auth works, and a secret goes nowhere but to the agent."""

import datetime
import ipaddress
import json
import logging
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import ValidationError
from starlette.responses import JSONResponse, RedirectResponse, Response

from countermand.agents.a2a.settings import A2ASettings
from countermand.model.errors import ConfigError, describe
from countermand.testing.a2a import Behaviour
from tests.agents.a2a.driver import Worker, pair
from tests.agents.a2a.stubs import card, greeting, stub

SECRET = "s3cret-0123456789"
HERE = "tests.agents.a2a.test_credentials"


class Signed(httpx.Auth):
    def auth_flow(self, request):
        request.headers["X-Signature"] = SECRET
        yield request


class Refreshing(httpx.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401:
            request.headers["Authorization"] = f"Bearer {SECRET}"
            yield request


class Failing(httpx.Auth):
    def auth_flow(self, request):
        if request.method == "POST":
            raise RuntimeError(f"the token service refused {SECRET}")
        yield request


KINDS = {
    "authorization": {"token_env": "AGENT_SECRET"},
    "x-key": {"api_key_env": "AGENT_SECRET", "api_key_header": "X-Key"},
    "x-signature": {"auth": f"{HERE}:Signed"},
}
every_kind = pytest.mark.parametrize("header", KINDS)


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("AGENT_SECRET", SECRET + "\n")


@pytest.mark.parametrize("settings", [KINDS["authorization"], {"auth": f"{HERE}:Refreshing"}])
async def test_a_protected_agent_is_started_once_and_stopped(settings):
    async with pair(Behaviour(then="wait"), settings, token=SECRET) as (agent, worker):
        await worker.stop((await worker.begin()).next_call())
    assert agent.task().state == "canceled"


async def test_a_missing_token_is_unsent_and_not_retried():
    async with pair(token=SECRET) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.last.retry_in) == ("unsent", None)
    assert heard.last.detail.startswith("not authorized")
    assert not agent.tasks


@every_kind
@pytest.mark.parametrize("where", ["status", "error", "output", "escaped"])
async def test_a_secret_that_the_agent_echoes_is_in_no_report_and_no_log(header, where, caplog):
    def echo(request):
        said = f"you sent {request.headers[header]}"
        return {
            "status": JSONResponse({"detail": said}, 403),
            "error": {"error": {"code": -32602, "message": said}},
            "output": greeting(said),
            "escaped": Response(json.dumps(greeting(said)).replace("-", "\\u002D")),
        }[where]

    caplog.set_level(logging.DEBUG)
    async with stub(echo) as server, Worker(server.url, **KINDS[header]) as worker:
        heard = await worker.start()
    assert "[secret]" in repr(heard.reports)
    assert SECRET not in repr(heard.reports) + caplog.text


async def test_the_error_of_a_users_auth_is_named_but_not_quoted():
    async with pair(settings={"auth": f"{HERE}:Failing"}) as (agent, worker):
        heard = await worker.start()
    assert heard.last.state == "unsent"
    assert heard.last.detail == "not authorized (auth raised RuntimeError)"
    assert not agent.entries("send")


@every_kind
@pytest.mark.parametrize("named_by", ["card", "redirect"])
@pytest.mark.parametrize("trusted", [False, True])
async def test_another_origin_gets_the_secret_only_if_it_is_trusted(header, named_by, trusted):
    async with (
        stub() as other,
        stub(
            post=lambda _: RedirectResponse(other.url, 307),
            get=lambda _: card(other.url if named_by == "card" else "/"),
        ) as server,
        Worker(server.url, trust_origins=[other.url] * trusted, **KINDS[header]) as worker,
    ):
        heard = await worker.start()
    if trusted:
        assert heard.text == "hello"
        assert SECRET in other.requests[0].headers[header]
    else:
        assert not other.requests
        assert heard.last.state == "unsent"
        assert "trust_origins" in heard.last.detail


async def test_with_no_credentials_a_card_may_name_another_origin():
    async with stub() as other, stub(get=lambda _: card(other.url)) as server:  # noqa: SIM117
        async with Worker(server.url) as worker:
            assert (await worker.start()).text == "hello"
    assert len(other.requests) == 1


def self_signed(path):
    """A certificate for loopback and its key, in one file."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return str(path)


async def test_a_private_ca_and_a_client_certificate(tmp_path):
    theirs, ours = self_signed(tmp_path / "agent.pem"), self_signed(tmp_path / "client.pem")
    tls = {"ssl_certfile": theirs, "ssl_ca_certs": ours, "ssl_cert_reqs": ssl.CERT_REQUIRED}
    async with pair(settings={"ca_file": theirs, "cert_file": ours}, **tls) as (agent, worker):
        async with Worker(agent.url, cert_file=ours) as doubting:
            assert "CERTIFICATE_VERIFY_FAILED" in (await doubting.start()).last.detail
        async with Worker(agent.url, ca_file=theirs) as anonymous:
            assert (await anonymous.start()).last.state == "unsent"
        assert not agent.log
        assert (await worker.start()).last.state == "completed"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"token_env": "NO_SUCH_VARIABLE"}, "token_env: the variable NO_SUCH_VARIABLE is not set"),
        ({"api_key_env": "TWO_LINES"}, "api_key_env: TWO_LINES cannot go in a header"),
        ({"ca_file": "no-such.pem"}, "ca_file: there is no file no-such.pem"),
        ({"ca_file": __file__}, "must be a readable PEM file"),
        ({"cert_file": __file__}, "must be a PEM certificate"),
        ({"auth": "no_such_module:auth"}, "auth: loading no_such_module:auth raised"),
        ({"auth": f"{HERE}:SECRET"}, "must be an httpx.Auth"),
    ],
)
def test_check_names_the_key_and_the_fault(settings, words, monkeypatch):
    monkeypatch.setenv("TWO_LINES", f"{SECRET}\nmore")
    with pytest.raises(ConfigError, match=words) as raised:
        A2ASettings(a2a="http://127.0.0.1:1", **settings).check()
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"a2a": "127.0.0.1:9001"}, "must be an http or https URL"),
        ({"a2a": "http://127.0.0.1:port"}, "must be an http or https URL"),
        ({"a2a": f"http://me:{SECRET}@127.0.0.1"}, "give secrets with token_env"),
        ({"token_env": SECRET}, "not the secret itself"),
        ({"token": SECRET}, "token: Extra inputs"),
        ({"key_file": "key.pem"}, "key_file needs cert_file"),
    ],
)
def test_a_bad_entry_is_refused_without_being_quoted(settings, words):
    with pytest.raises(ValidationError) as raised:
        A2ASettings(**{"a2a": "http://127.0.0.1:1", **settings})
    assert words in describe(raised.value)
    assert SECRET not in str(raised.value)
