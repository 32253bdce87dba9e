"""Config files as people save them, and the errors that name the file, the line and the key."""

import pytest

from countermand import ConfigError
from countermand.settings.config import load

CLEAN = """\
# Équipe
agents:
  café: {a2a: "http://127.0.0.1:9001", patience: 5m, ca_file: certs/ca.pem}
  coder:
    acp: [agent, --fast, no, 3]
store: {folder: big}
objective: {stop: 500ms, settle: 30}
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    config = load(tmp_path / "c.yaml")
    assert config.agents["café"].patience == 300
    assert config.agents["café"].ca_file == tmp_path / "certs/ca.pem"
    assert config.agents["coder"].acp == ["agent", "--fast", "no", "3"]
    assert (config.store.folder, config.objective.stop) == (tmp_path / "big", 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"agents:\n  a:\n    a2a: http://h\n    tokn_env: X\n", ":4: agents.a.tokn_env: there"),
        (b"agents:\n  a: {a2a: ftp://h}\n", ":2: agents.a.a2a: must be an http"),
        (b"agents:\n  a: http://h\n", ":2: agents.a: give one of"),
        (b"agents:\n  a: {a2a: 'http://h'}\n  a: {acp: [x]}\n", ":3: the key 'a' is given twice"),
        (b"agents:\n\ta: {}\n", ":2: "),
        (b"agents: [a]\n", ":1: agents: "),
        (b"\nagent: {}\n", ":2: agent: there is no such key"),
        (b"- a\n", ":1: a config is a mapping"),
        (b"sweep_every: often\n", ":1: sweep_every: 'often' is not a duration"),
        (b"\n# caf\xe9\n", ":2: this is not UTF-8 text"),
        (b"agents:\n  a: {a2a: 'http://h', token_env: 'sk-s3cret'}\n", ":2: agents.a.token_env"),
        (b"a: &a [1,1,1,1,1,1,1,1,1,1]\n" + b"".join(
            b"%c: &%c [%s]\n" % (n + 1, n + 1, b",".join([b"*%c" % n] * 10)) for n in range(97, 107)
        ), "more than 1,000,000 values"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_line_and_key(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(ConfigError) as caught:
        load(tmp_path / "c.yaml")
    assert str(caught.value).startswith(str(tmp_path / "c.yaml")) and message in str(caught.value)
    assert "s3cret" not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("content", ["", "# nothing\n", "agents:\n", "---\nagents: {}\n"])
def test_an_empty_config_has_no_agents(tmp_path, content):
    (tmp_path / "c.yaml").write_text(content)
    assert load(tmp_path / "c.yaml").agents == {}


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("agents:\n  one:\n    a2a:~http://a\n", 3),
        ("agents:\n  one:\n    a2a~: http://a\n", 3),
        ("agents:\n  one: {a2a:~http://a}\n", 2),
        ("agents:~\n  one: {a2a: http://a}\n", 1),
        ("agents:\n  one:\n    a2a:~http://a\n    token_env: T\n", 3),
        ("agents:\n~~one: {a2a: http://a}\n", 2),
        ("gateway:\n  origins:\n    -~http://a\n", 3),
        ("host: mine~\n", 1),
        ("host: mine~# a comment\n", 1),
        ('host:~"mine"\n', 1),
        ('host: "mine"~\n', 1),
    ],
)
@pytest.mark.parametrize(("odd", "name"), [("\u00a0", "no-break space"), ("\u200b", "U+200B")])
def test_an_odd_space_is_named_with_its_line(tmp_path, content, line, odd, name):
    (path := tmp_path / "config.yaml").write_text(content.replace("~", odd), encoding="utf-8")
    with pytest.raises(ConfigError) as refused:
        load(path)
    assert f"config.yaml:{line}: " in str(refused.value) and name in str(refused.value)


def test_an_odd_space_in_json_is_named(tmp_path):
    (path := tmp_path / "config.json").write_text('{\n"host":\u00a0"mine"}', encoding="utf-8")
    with pytest.raises(ConfigError, match=r"json:2: .*no-break space"):
        load(path)


@pytest.mark.parametrize("typed", ["5\u00a0km", "'\u00a0km'"])
def test_an_odd_space_within_text_or_in_quotes_is_kept(tmp_path, typed):
    (path := tmp_path / "config.yaml").write_text(f"host: {typed}", encoding="utf-8")
    assert load(path).host == typed.strip("'")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("```yaml\nhost: mine\n```\n", ":1: this line is a Markdown code fence"),
        ("gateway: {jwt: {secret_env: S, scope_prefix: 'api/ '}}", "scope_prefix: no scope can"),
        ("store:\n\tfolder: here\n", ":2: this line is indented with a tab"),
    ],
)
def test_what_pasting_leaves_behind_is_named(tmp_path, content, message):
    (path := tmp_path / "config.yaml").write_text(content)
    with pytest.raises(ConfigError, match=message):
        load(path)
