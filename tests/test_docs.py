"""The examples in the README and the manual run, page by page, in an empty folder.

- A block whose first line is `# NAME.EXT` is saved under that name, as is one after `<!-- file: NAME -->`.
- `toml` blocks must load. `python` blocks share a namespace, run under a virtual clock, and may `await`.
- In `console` blocks each `$ command` runs, and must print what follows it. `...` matches anything.
- After `<!-- from: PATH -->`, a block is not run: it must be an excerpt of that file, which has its own tests.
- A page that names the gate of `examples/maintenance_gate` has it installed.
"""

import ast
import doctest
import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from holdoff.config.load import open_catalog
from tests.plugins import install_example
from tests.support import FREE_THREADED

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
if FREE_THREADED:
    PAGES.remove(ROOT / "docs" / "grpc.md")
BLOCK = re.compile(r"(?:<!-- (file|from): (\S+) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(params=PAGES, ids=lambda page: page.name)
def page(request):
    return request.param


def test_examples_run(page, tmp_path, tmp_path_factory, monkeypatch, clock, fresh_readers):
    if "maintenance_window" in page.read_text():
        install_example(monkeypatch, tmp_path_factory.mktemp("site"))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for marker, path, language, text in BLOCK.findall(page.read_text()):
        if marker == "from":
            assert stripped(text) in stripped((ROOT / path).read_text()), f"not an excerpt of {path}:\n{text}"
            continue
        named = re.match(r"# (\S+\.\w+)\n", text)
        file = path or (named[1] if named else "unnamed.toml" if language == "toml" else None)
        if file:
            Path(file).write_text(text)
        if language == "toml":
            open_catalog(file, {}, allow_endless=True)
        elif language == "python" and not file:
            result = eval(compile(text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
            if inspect.iscoroutine(result):
                clock.run(result)
        elif language == "console":
            run_commands(text)


def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def stripped(text):
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def run_commands(text):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        done = subprocess.run(command, shell=True, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(expected, done.stdout, flags), (
            f"$ {command}\nprinted:\n{textwrap.indent(done.stdout, '  ')}"
        )
