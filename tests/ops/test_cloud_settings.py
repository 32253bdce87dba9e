"""Temporal's standard settings for TLS, client certificates and API keys, as its Cloud needs."""

import asyncio
import contextlib
import ssl
import subprocess

import pytest


def certificate(folder, name):
    files = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(
        [*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


@pytest.mark.heavy
async def test_commands_reach_temporal_with_a_client_certificate_and_a_key(fleet, tmp_path):
    server, client = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client[0])
    tls.load_cert_chain(*server)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.set_alpn_protocols(["h2"])

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        behind = await asyncio.open_connection(*fleet.temporal.address.split(":"))
        await asyncio.gather(copy(reader, behind[1]), copy(behind[0], writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls) as front:
        keyed = {
            "TEMPORAL_ADDRESS": f"127.0.0.1:{front.sockets[0].getsockname()[1]}",
            "TEMPORAL_API_KEY": "s3cret-key",
            "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(server[0]),
        }
        mutual = {
            "TEMPORAL_TLS_CLIENT_CERT_PATH": str(client[0]),
            "TEMPORAL_TLS_CLIENT_KEY_PATH": str(client[1]),
        }
        refused, let_in = await asyncio.gather(
            fleet.cli("ls", "--delegation", "none", "--json", env=keyed),
            fleet.cli("ls", "--delegation", "none", "--json", env=keyed | mutual),
        )
    assert (let_in.code, let_in.json) == (0, [])
    assert refused.code == 1 and "Temporal" in refused.err and "s3cret" not in refused.err
