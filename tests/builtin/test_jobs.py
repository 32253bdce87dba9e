"""Job files, as people save them and as they get them wrong."""

import pytest

from countermand import UsageError
from countermand.builtin.fanout.job import Job
from countermand.cli.run import _read_job
from countermand.settings.config import load

JOB = """\
mode: race
calls:
  - name: no
    agent: agent
    message: Réserve un café
    timeout: 5m
  - {name: 2024, agent: agent, message: no, timeout: 300, undo: annule, undo_timeout: 90s}
"""


def read(tmp_path, content):
    (path := tmp_path / "job.yaml").write_bytes(content)
    config = load({"agents": {"agent": {"a2a": "http://127.0.0.1:1"}}})
    return Job.model_validate(_read_job(f"@{path}", config))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_job_reads_the_same_however_it_was_saved(tmp_path, encoding):
    first, second = read(tmp_path, JOB.replace("\n", "\r\n").encode(encoding)).calls
    assert (first.name, first.message, first.timeout) == ("no", "Réserve un café", 300)
    assert (second.name, second.message, second.timeout) == ("2024", "no", 300)
    assert second.undo_timeout == 90


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("    agent: agent", "    agent: agnet", ":4: calls.0.agent: there is no agent called"),
        ("    message:", "    mesage:", ":5: calls.0.mesage: there is no such key"),
        ("5m", "5 parsecs", ":6: calls.0.timeout: .* is not a duration"),
        ("Réserve un café", "", ":5: calls.0.message: give text"),
        ("undo: annule", "undo: no", ":7: calls.1.undo: .* leave undo out"),
        ("90s", "2h", ":7: calls.1.undo_timeout: .* 1h at most"),
        ("2024", "no", ":2: calls: calls 0 and 1 are both called 'no'"),
        ("2024", "a/b", ":7: calls.1.name: .* no '/'"),
        ("race", "first", ":1: mode: .*'all', 'race' or 'quorum'"),
        ("race", "quorum", ":1: mode quorum needs quorum"),
        ("race", "quorum\nquorum: 3", ":2: quorum: it cannot be more than the 2 calls"),
        ("race", "race\nquorum: 1", ":2: quorum: this needs mode: quorum"),
        ("race", "race\nlimit: 0", ":2: limit: "),
        ("race", "race\nlimit: true", ":2: limit: give a number"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, right, wrong, fault):
    with pytest.raises(UsageError, match=f"job.yaml{fault}"):
        read(tmp_path, JOB.replace(right, wrong).encode())


async def test_run_fanout_needs_only_a_config_and_a_job(fleet, agent, tmp_path):
    (tmp_path / "job.yaml").write_text(JOB.replace("race", "all"), encoding="utf-16")
    done = await fleet.cli("run", "fanout", "--input", "@job.yaml", "--json", cwd=tmp_path)
    assert (done.code, [*done.json["result"]]) == (0, ["no", "2024"]), done.err
    assert sorted(task.message for task in agent.tasks) == ["Réserve un café", "no"]
