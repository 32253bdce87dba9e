"""A real model on loopback: SmolLM2, served by llama.cpp with one thread.

`python -m dev.interop.models.llama` serves it on port 8080, until Ctrl-C.
"""

import os
from pathlib import Path

from dev.interop.environments import conda_program, made_file, python_environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HERE = Path(__file__).parent


def command(port: int) -> list[str]:
    """The first call installs the server, and downloads and converts the model."""
    python = python_environment("gguf", _HERE / "pins/convert.txt")
    weights = made_file("smollm2.gguf", python, _HERE / "convert.py", MODEL)
    return [
        str(conda_program("llama.cpp=9222=cpu_*", "llama-server")),
        *("--model", str(weights), "--alias", "smollm2", "--ctx-size", "4096"),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-webui"),
        *("--threads", "1", "--parallel", "1"),
    ]


if __name__ == "__main__":
    server = command(8080)
    os.execv(server[0], server)
