"""The scrubber alone, on inputs that are made up."""

import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from countermand.agents.secrets.scrubber import Scrubber, TextStream
from tests.model.cases import cases

SECRETS = ["Zq7/x+Lm9Rt2Vb5=", 'p@ss "w0rd"\\&é9Xy', "pw1", "postgres"]
SPELLINGS = [str, json.dumps, quote_plus, lambda secret: quote(quote(secret, safe=""))]
WORDS = [" ", "\n", "a", "p", "Z", "%", "\\", "é", *SECRETS, *map(quote_plus, SECRETS)]


@cases(300)
@given(st.lists(st.sampled_from(WORDS)).map("".join), st.lists(st.integers(1, 9), min_size=1))
def test_a_text_is_masked_alike_wherever_it_is_cut(text, sizes):
    scrub, rest, shown = Scrubber(SECRETS), text + " .", ""
    stream, whole = TextStream(scrub), scrub.text(rest)
    while rest:
        size = sizes[len(rest) % len(sizes)]
        shown, rest = shown + stream.feed(rest[:size]), rest[size:]
    assert shown + stream.flush() == whole


def test_each_spelling_is_masked_once_and_its_surroundings_stay():
    scrub = Scrubber([*SECRETS, "secret"])
    for secret in SECRETS:
        for spell in [*SPELLINGS, html.escape]:
            masked = scrub.text(f"a%3D{spell(secret).strip(chr(34))} b")
            assert masked.startswith("a%3D[secret]") and masked.endswith(" b"), masked
            assert scrub.text(masked) == masked
    assert scrub.text("postgresql has pw12") == "postgresql has pw12"


def test_only_the_latest_secrets_are_kept_and_one_in_use_is_never_forgotten():
    scrub = Scrubber(latest=3)
    for number in range(5):
        scrub.add(["fixed", f"pw{number}"])
    assert scrub.text("fixed pw0 pw3 pw4") == "[secret] pw0 [secret] [secret]"


@pytest.mark.parametrize(
    "spelt", [r"p\u0026s=w+0rd", r"p\u0026s\u003dw+0rd", r"p&s=w\u002B0rd", r"p\&s\=w\+0rd"]
)
def test_a_secret_with_few_letters_is_masked_whichever_of_its_marks_are_escaped(spelt):
    scrub, text = Scrubber(["p&s=w+0rd"]), f"you sent {spelt}, p&s"
    assert scrub.text(text) == "you sent [secret], p&s"
    stream = TextStream(scrub)
    assert "".join(map(stream.feed, text)) + stream.flush() == "you sent [secret], p&s"
