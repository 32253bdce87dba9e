"""The fleet's entry point. Run as many as you like: `python worker.py`."""

import countermand

if __name__ == "__main__":
    countermand.serve("workflows", "activities", "compensations")
