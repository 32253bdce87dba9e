"""The Temporal UI, in headless Chromium. Set SCREENSHOT to a path to save the README's picture."""

import os
import shutil
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright, expect

from countermand.testing import Behaviour, local_temporal
from tests.support.fleet import Fleet, eventually, shown
from workflows.research import research

pytestmark = pytest.mark.timeout(400)
expect.set_options(timeout=60_000)

HOSTILE = "`` ![x](/seen.png) <img src=/seen.png> [link](/seen) www.example.com **b**"


@pytest.fixture(scope="module")
async def temporal():
    async with local_temporal() as server:
        yield server


@pytest.fixture
async def page(temporal):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    async with async_playwright() as playwright:
        # No name resolves, so the browser can reach only the address that it is given.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = await browser.new_page(
            base_url=f"{temporal.ui}/namespaces/default/", viewport={"width": 1440, "height": 900}
        )
        page.set_default_timeout(60_000)
        yield page
        await browser.close()


async def details(page, run):
    await page.goto(f"workflows/{run.id}")
    await page.get_by_role("tab", name="User Metadata").click()
    return page.frame_locator("iframe[src*='/render']").last.locator("body")


async def test_a_run_is_read_cancelled_and_found_in_the_ui(temporal, page, agent, tmp_path):
    findings = ["Sells to mid-size firms. ", "Prices rose this year."]
    agent.behaviour = Behaviour(chunks=findings[:1], artifact="analysis", then="wait")
    agent.when = {"acme": Behaviour(chunks=findings, artifact="analysis")}
    async with Fleet(temporal, tmp_path, {"analyst": {"a2a": agent.url}}) as fleet:
        run = await fleet.start(research, {"folder": tmp_path / "docs"}, id="research-7")
        await shown(run, lambda o: len(o.artifacts) == 3 and o.children[0].state == "completed")
        await expect(await details(page, run)).to_contain_text(
            "Waiting on globex (working), initech"
        )

        await page.get_by_role("button", name="Request Cancellation").click()
        await page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
        await run.outcome()
        assert len(agent.entries("canceled")) == 2 and not list((tmp_path / "docs").iterdir())
        assert [line.door for line in (await run.audit()).lines if line.door] == ["temporal"]

        summary = await details(page, run)
        for words in ("canceled, clean", "open_document step, undone", "canceled, confirmed"):
            await expect(summary).to_contain_text(words)
        if path := os.environ.get("SCREENSHOT"):
            await page.screenshot(path=path)
        await page.get_by_role("tab", name="Memo").click()
        await expect(page.locator("main")).to_contain_text("countermand.outcome")
        await page.get_by_role("tab", name="Timeline").click()
        for name in (
            "delegate acme, globex, initech",
            "stop globex, initech",
            "undo open_document",
        ):
            await expect(page.locator("main")).to_contain_text(name)

        client = await fleet.client()
        await eventually(lambda: client.runs(state="canceled"))
        query = (
            'CountermandState="canceled" AND CountermandReason="client-requested" '
            'AND CountermandClean=true AND RootWorkflowId="research-7"'
        )
        await page.goto(f"workflows?query={quote(query)}")
        await expect(page.get_by_role("link", name="research-7").first).to_be_visible()


async def test_an_agents_text_stays_text(temporal, page, agent, tmp_path):
    agent.behaviour = Behaviour(chunks=[HOSTILE], artifact=HOSTILE, then="ask", question=HOSTILE)
    async with Fleet(temporal, tmp_path, {"analyst": {"a2a": agent.url}}) as fleet:
        run = await fleet.start(research, {"folder": tmp_path, "competitors": ["*acme*"]})
        await shown(run, lambda outcome: outcome.questions)
        summary = await details(page, run)
        await expect(summary).to_contain_text(f"Asks *acme*: {HOSTILE}")
        assert await summary.locator("a, img, em").count() == 0
        assert await summary.locator("strong").all_inner_texts() == ["input-required"]
