"""Runs Codex's ACP adapter against a scripted model: `offline_codex.py finish|hold ADAPTER`.

It must be started in a network namespace of its own. The model says "The answer is 42." and then
finishes or holds.
"""

import asyncio
import sys
from pathlib import Path

from isolation import bring_up_loopback

from countermand.testing import ScriptedModel, Turn

CONFIG = """
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{exporter = "none", metrics_exporter = "none", trace_exporter = "none"}}
features = {{plugins = false, apps = false}}

[model_providers.scripted]
name = "scripted"
base_url = "{url}"
requires_openai_auth = true
"""


async def main(manner, adapter):
    async with ScriptedModel([Turn("The answer is 42.", hold=manner == "hold")]) as model:
        (home := Path.home() / ".codex").mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(CONFIG.format(url=model.url))
        return await (await asyncio.create_subprocess_exec(adapter)).wait()


bring_up_loopback()
sys.exit(asyncio.run(main(*sys.argv[1:])))
