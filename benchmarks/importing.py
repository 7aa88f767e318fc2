"""A cold import, each in a new interpreter, with bytecode already cached."""

import os
import subprocess
import sys

from benchmarks.measuring import Ratio

PROGRAM = "import time; began = time.process_time(); from {} import retry; print(time.process_time() - began)"


def measure(rounds):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    best = {"holdoff": float("inf"), "tenacity": float("inf")}
    for _ in range(rounds + 1):
        for name in best:
            seconds = float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(name)], env=env))
            best[name] = min(best[name], seconds * 1e6)
    return {"import": best}, [Ratio("cold import of retry", "tenacity", best["holdoff"] / best["tenacity"], 2)]
