"""What pyproject.toml allows is what the code can work with."""

import ast
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.fleet import ROOT

# By the name that is imported. No import shows that we use private attributes of the last two.
DISTRIBUTIONS = {
    "agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "langchain_core": "langchain-core",
    "langgraph.prebuilt": "langgraph-prebuilt",
}


def privately_imported():
    for path in (ROOT / "countermand").rglob("*.py"):
        if "._" not in (text := path.read_text()) and "import _" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("countermand"):
                parts = [*node.module.split("."), *(each.name for each in node.names)]
                if any(part.startswith("_") and not part.endswith("__") for part in parts):
                    yield DISTRIBUTIONS.get(parts[0], canonicalize_name(parts[0]))


def test_a_dependency_whose_private_names_we_use_is_held_to_one_minor_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    narrow = set()
    for needed in (Requirement(each) for group in groups for each in group):
        bounds = {each.operator: Version(each.version) for each in needed.specifier}
        low = bounds.get(">=")
        if low and bounds.get("<") == Version(f"{low.major}.{low.minor + 1}"):
            narrow.add(needed.name)
    assert {*privately_imported(), *DISTRIBUTIONS.values()} - narrow == set()
