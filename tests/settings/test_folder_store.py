"""Who may read the files of a store in a folder."""

import stat

import pytest

import countermand
from countermand import Part, Saga, delegation
from countermand.settings.converter import store_part
from tests.support.fleet import eventually


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("given", "made"),
    [
        (None, {0o700, 0o600}),
        (0o755, {0o700, 0o600}),
        (0o750, {0o750, 0o640}),
        (0o775, {0o770, 0o660}),
        (0o2770, {0o2770, 0o660}),
    ],
)
async def test_files_are_private_unless_their_folder_is_shared_with_its_group(
    temporal, tmp_path, given, made
):
    folder = tmp_path / "store"
    if given:
        folder.mkdir()
        folder.chmod(given)
    config = {"store": {"folder": folder}}
    client = await countermand.connect(await temporal.connect(), config=config)
    await store_part(client.temporal.data_converter, Part(text="private"))
    assert modes(folder) == made and stat.S_IMODE(folder.stat().st_mode) == (given or 0o700)


@delegation
async def idle(saga: Saga) -> None:
    pass


async def test_a_worker_closes_the_folders_that_were_left_open_to_all(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    old = [tmp_path / "store/ab", tmp_path / "countermand/store/cd"]
    for folder in old:
        folder.mkdir(parents=True)
        for each in (folder, folder.parent):
            each.chmod(0o755)
    await fleet.serve(idle)
    await eventually(lambda: not any(folder.stat().st_mode & 0o077 for folder in old))
