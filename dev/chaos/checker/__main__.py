"""`python -m dev.chaos.checker evidence.json` judges the evidence that a chaos run has kept."""

import json
import sys
from pathlib import Path

from dev.chaos.checker import violations

found = violations(json.loads(Path(sys.argv[1]).read_text()))
print(*found, f"{len(found)} violations", sep="\n")
sys.exit(bool(found))
