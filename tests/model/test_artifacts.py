"""Output is assembled once and in order, however it is cut up, repeated and read back."""

from hypothesis import given
from hypothesis import strategies as st

from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import Piece, Update
from countermand.model.transcript import Chunk, Transcript, coalesce
from countermand.model.values import Part
from tests.model.cases import Tape, cases

tapes = st.binary(min_size=60, max_size=60).map(Tape)
# Few and alike, so that repeats in the output itself are common.
PARTS = [
    *(Part(text=text) for text in ("a", "a", "b", "ab", "é🙂", "")),
    Part(data={"n": 1}),
    Part(text="a", filename="a.txt"),
    Part.file(b"a"),
]


def some_parts(tape, most=4):
    return [tape.one(*PARTS) for _ in range(tape.one(*range(most + 1)))]


def atoms(parts):
    """What a reader sees, whatever the cuts in the text."""
    prose = [part.text is not None and part.filename is None for part in parts]
    return [a for part, p in zip(parts, prose, strict=True) for a in (part.text if p else [part])]


def content(transcript):
    return {each.name: atoms(each.parts) for each in transcript.artifacts("", finished=False)}


def honest_chunks(tape):
    """Two artifacts as they are streamed, with repeats and with read-backs, old and new."""
    written, chunks = {}, []
    for _ in range(tape.one(*range(1, 12))):
        id = tape.one("x", "y")
        parts = written.setdefault(id, [])
        how = tape.one("stream", "stream", "read", "repeat") if parts else "stream"
        if how == "repeat":
            chunks.append(tape.one(*chunks))
            continue
        at, more = len(atoms(parts)), some_parts(tape)
        parts += more
        chunks.append(
            Chunk(id=id, parts=parts) if how == "read" else Chunk(id=id, at=at, parts=more)
        )
    return {id: atoms(parts) for id, parts in written.items()}, chunks


@cases(400)
@given(tapes)
def test_each_piece_is_kept_once_and_in_order(tape):
    written, chunks = honest_chunks(tape)
    assert list(content(Transcript(chunks)).items()) == list(written.items())
    assert content(Transcript(coalesce(chunks))) == written
    assert content(Transcript(chunks + chunks)) == written


@cases(400)
@given(tapes)
def test_a_watcher_that_gets_only_the_news_ends_with_the_same_output(tape):
    source, watcher = Transcript(), Transcript()
    for _ in range(8):
        chunk = Chunk(
            id=tape.one("x", "y"),
            at=tape.one(0, 0, 1, 2, 3, 50),
            parts=some_parts(tape, 3),
            complete=tape.once_in(3),
            replace=tape.once_in(3),
        )
        if news := source.apply(chunk):
            watcher.apply(news)
        assert watcher.chunks() == source.chunks()
    assert Transcript(source.chunks()).chunks() == source.chunks()


@cases(400)
@given(tapes)
def test_an_a2a_stream_and_its_read_backs_give_what_the_agent_wrote(tape):
    """The stream breaks anywhere, and the last read may double a chunk or have none."""
    parts = [Part(text=f"{n},") for n in range(tape.one(*range(1, 9)))]
    heard = tape.one(*range(len(parts), -1, -1))
    output, kept = Output(limit=10**6), []

    def read(stored, witnessed=False):
        return output.read(Update("task", pieces=[Piece("x", "x", stored)]), witnessed)

    for index, part in enumerate(parts[:heard]):
        kept += output.streamed(Piece("x", "x", [part], append=index > 0))
    for upto in range(len(parts) + 1):
        kept += read(parts[:upto]) if heard < len(parts) and tape.once_in(3) else []
    whole = heard == len(parts)
    kept += read(tape.one(parts, parts + parts[-1:], []) if whole else parts, whole)
    assert content(Transcript(coalesce(kept))) == {"x": atoms(parts)}
