"""The code that the manual prints."""

import re
import sys
from types import ModuleType

from tests.support.fleet import ROOT


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def module_of(code, monkeypatch):
    monkeypatch.setitem(sys.modules, "guide", module := ModuleType("guide"))
    exec(code, vars(module))
    return module
