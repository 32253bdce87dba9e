"""The code race, judged by the disk, by git and by the coders' own logs."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from temporalio.exceptions import ApplicationError

from activities.code_race import Challenge, Contender, Worktree
from countermand.testing import SimulatedACPAgent
from dev.demos.code_race import git, new_repo
from tests.support.fleet import effects, shown
from workflows.code_race import code_race

pytestmark = pytest.mark.heavy

FIX = "write:calc.py=def add(a, b):\n    return a + b\n"
TEST = [sys.executable, "-B", "-S", "-c", "import calc; assert calc.add(2, 3) == 5"]


class Race:
    """The coder fixes the code once it is let go. The rival does as it is told."""

    def __init__(self, fleet, folder):
        self.fleet, self.folder = fleet, folder
        self.test = TEST
        self.repo = new_repo(folder / "calc")

    async def start(self, *steps):
        self.coder = SimulatedACPAgent(self.folder / "coder.log", f"wait:{self.folder}/go", FIX)
        self.rival = SimulatedACPAgent(self.folder / "rival.log", *steps)
        for name in ("coder", "rival"):
            self.fleet.config["agents"][name] = {"acp": getattr(self, name).command}
        challenge = Challenge(repo=str(self.repo), task="Fix add().", test=self.test)
        return await self.fleet.start(code_race, challenge, grace=120)

    def let_go(self):
        (self.folder / "go").touch()

    @property
    def rivals_tree(self):
        return Path(self.rival.events("started")[0]["cwd"])

    @property
    def worktrees(self):
        return git(self.repo, "worktree", "list").splitlines()[1:]


@pytest.fixture
def race(fleet, tmp_path):
    return Race(fleet, tmp_path)


def patches(outcome):
    return {each.name: each.text for each in outcome.artifacts if each.name.endswith(".patch")}


async def test_a_losers_worktree_stays_until_its_stray_process_is_gone(race):
    run = await race.start("write:idea.txt=almost", "daemon:build.log", "hang")
    await race.rival.reached("hang")
    race.let_go()
    outcome = await run.outcome()
    assert (outcome.result["winner"], outcome.clean) == ("coder", True)
    # The process makes its folder again every 10 ms, so an early removal would not have lasted.
    assert race.rival.alive() == [] and not race.rivals_tree.exists() and race.worktrees == []
    assert "+almost" in patches(outcome)["rival.patch"]
    assert "+still here" in patches(outcome)["rival.patch"]
    assert patches(outcome)["coder.patch"] == Path(outcome.result["patch_file"]).read_text()
    git(race.repo, "apply", outcome.result["patch_file"])
    assert subprocess.run(TEST, cwd=race.repo).returncode == 0


async def test_a_losers_worktree_stays_until_its_diff_is_safe(race):
    run = await race.start("write:idea.txt=almost", "hang")
    await race.rival.reached("hang")
    (obstacle := race.rivals_tree.with_name("changes.draft")).mkdir()
    race.let_go()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("completed", False)
    assert effects(outcome.children[1]) == {
        "create_worktree": "undo-held",
        "track_changes": "undo-failed",
    }
    assert (race.rivals_tree / "idea.txt").read_text() == "almost"
    obstacle.rmdir()
    await run.retry()
    assert "+almost" in patches(await shown(run, lambda now: now.clean))["rival.patch"]
    assert race.worktrees == []


async def test_the_first_to_finish_loses_if_its_tests_fail(race):
    run = await race.start("write:calc.py=add = max")
    await shown(run, lambda now: [child.state for child in now.children][1:] == ["failed"])
    race.let_go()
    outcome = await run.outcome()
    assert (outcome.result["winner"], outcome.clean, race.worktrees) == ("coder", True, [])
    assert "+add = max" in patches(outcome)["rival.patch"]


async def test_a_daemon_that_the_tests_start_does_not_outlive_the_race(race, tmp_path):
    pids = tmp_path / "pids"
    race.test = ["sh", "-c", f"setsid sleep 600 & echo $! >> {pids}; sleep 0.2"]
    run = await race.start("hang")
    race.let_go()
    assert (await run.outcome()).clean
    left = [psutil.Process(pid) for pid in [int(pids.read_text())] if psutil.pid_exists(pid)]
    for process in left:
        process.kill()
    assert not left


async def test_a_cancelled_race_keeps_the_patches_and_no_worktree(race):
    run = await race.start("write:idea.txt=almost", "hang")
    await race.rival.reached("hang")
    await run.cancel()
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean, race.worktrees) == ("canceled", True, [])
    assert "+almost" in patches(outcome)["rival.patch"]
    assert race.coder.alive() == race.rival.alive() == []


def test_a_worktree_that_lands_after_its_undo_is_refused(tmp_path):
    contender = Contender(repo=str(new_repo(tmp_path / "calc")), coder="coder")
    worktree = Worktree.of(contender, "key")
    worktree.remove()
    with pytest.raises(ApplicationError, match="undone already"):
        worktree.create()
    assert not worktree.path.exists()
