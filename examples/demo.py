"""Runs both example controllers under the policies in retry.toml. `make demo` runs this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import holdoff

EXAMPLES = Path(os.path.relpath(Path(__file__).parent))
POLICIES = EXAMPLES / "retry.toml"
VARIABLE = "HOLDOFF_POLICY__JOB__TOTAL__RETRIES"
MIDWAY = "keeps-dying: retry", "after failure 2"


def main():
    try:
        holdoff.load(POLICIES)
    except holdoff.ConfigError as error:
        sys.exit(str(error))
    say(f"Two controllers, with their policies in one file: {POLICIES}")

    say("\n== 1. An SDK controller sends 1,000 actions to a gRPC server that has a bad day ==\n")
    run("sdk_controller.py")

    say("\n== 2. A backend controller relaunches four real processes ==\n")
    say("  never-starts  is killed before it makes progress, every time")
    say("  keeps-dying   makes progress and is then killed, on its first 6 attempts")
    say("  preempted     is preempted on its first 6 attempts, which the total of retries leaves out")
    say("  healthy       just works\n")
    with tempfile.TemporaryDirectory() as work:
        if run_until_midway("backend_controller.py", work):
            say("\n-- SIGKILL! The controller is dead. A new one goes on from the stored counts. --\n")
            run("backend_controller.py", work)

    if os.environ.get(VARIABLE):
        say(f"\nThat was with {VARIABLE}={os.environ[VARIABLE]}, which overrides the file.")
    else:
        say(f"\nNow give keeps-dying the retries that it needs, with no edit to the file:\n\n  {VARIABLE}=6 make demo")


def run(script, *arguments):
    if subprocess.run([sys.executable, EXAMPLES / script, POLICIES, *arguments]).returncode:
        sys.exit(f"{script} failed")


def run_until_midway(script, *arguments):
    """Whether it got that far, and was killed."""
    command = [sys.executable, EXAMPLES / script, POLICIES, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as controller:
        for line in controller.stdout:
            say(line.rstrip())
            if all(part in line for part in MIDWAY):
                controller.kill()
    if controller.returncode > 0:
        sys.exit(f"{script} failed")
    return controller.returncode < 0


def say(text):
    print(text, flush=True)


if __name__ == "__main__":
    main()
