"""Two coders race. The loser ignores the cancel and leaves a process writing in its worktree."""

import subprocess
import tempfile
from pathlib import Path

from activities.code_race import Challenge
from countermand.testing import SimulatedACPAgent
from dev.demos.stage import perform, stage, watch

_BROKEN = "def add(a, b):\n    return a - b\n"
_FIXED = "def add(a, b):\n    return a + b\n"
_HALF_DONE = "def add(*numbers):\n    total = 0\n"


def git(repo: Path, *arguments: str) -> str:
    who = ["-c", "user.name=demo", "-c", "user.email=demo@example.com", "-c", "commit.gpgsign=0"]
    command = ["git", "-C", str(repo), *who, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def new_repo(repo: Path) -> Path:
    repo.mkdir()
    (repo / "calc.py").write_text(_BROKEN)
    git(repo, "init")
    git(repo, "add", "calc.py")
    git(repo, "commit", "--message", "Add calc")
    return repo


async def demo() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        repo, go = new_repo(folder / "calc"), folder / "go"
        coder = SimulatedACPAgent(
            folder / "coder.log", f"wait:{go}", f"write:calc.py={_FIXED}", "say:Fixed.", "cost:0.02"
        )
        rival = SimulatedACPAgent(
            folder / "rival.log",
            *("--on-cancel", "ignore", "--stubborn", "say:Rewriting it all."),
            *(f"write:calc.py={_HALF_DONE}", "cost:0.05", "daemon:build.log", "hang"),
        )
        agents = {
            "coder": {"acp": coder.command, "permissions": "allow"},
            "rival": {"acp": rival.command, "permissions": "allow", "cancel_timeout": 1},
        }
        test = ["python3", "-B", "-c", "import calc; assert calc.add(2, 3) == 5"]
        async with stage(agents) as demo:
            challenge = Challenge(repo=str(repo), task="Fix add().", test=test)
            run = await demo.client.start("code_race", challenge, id="code-race-3")

            async def head_start() -> None:
                await rival.reached("hang")
                go.touch()

            outcome = await watch(run, head_start())
        patches = {each.name: each.text for each in outcome.artifacts if ".patch" in each.name}
        cancels, alive = len(rival.received("session/cancel")), coder.alive() + rival.alive()
        worktrees = len(git(repo, "worktree", "list").splitlines()) - 1
        print(f"The loser's own log: {cancels} cancel heard. Processes still alive: {len(alive)}.")
        print(f"Patches kept: {', '.join(patches)}. Worktrees left: {worktrees}.")
        saved = "total = 0" in patches.get("rival.patch", "")
        return outcome.clean is True and saved and not alive and not worktrees


if __name__ == "__main__":
    perform(demo)
