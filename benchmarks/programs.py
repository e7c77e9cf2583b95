"""Runs a measuring program in a process of its own, on one thread."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


class Finished(Exception):
    """Ends a library's own training loop."""


class Program:
    """One of the measuring programs, in a process of its own, which prints lines of JSON."""

    def __init__(self, folder: str, program: str, *words: str, root: Path = ROOT) -> None:
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled",  # so the first compile is cold
            "TMPDIR": folder,  # where torch keeps its precompiled headers
            "PYTHONPATH": str(root),
            "OMP_NUM_THREADS": "1",
            "JAX_PLATFORMS": "cpu",
        }
        self.launched, self.errors = time.time(), tempfile.TemporaryFile("w+")
        self.process: Any = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.{program}", *words],
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )

    def read(self) -> dict[str, Any]:
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        self.errors.seek(0)
        sys.exit(f"{self.errors.read()}\n{self.process.args[2:]} failed. Is the bench extra there?")

    def turn(self) -> dict[str, Any]:
        print(file=self.process.stdin, flush=True)
        return self.read()

    def close(self) -> None:
        self.process.communicate()
