"""Installing plug-ins for a test: real entry points, with no need for pip."""

import os
import tomllib

from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "maintenance_gate"


def install(monkeypatch, folder, groups, name="plugins", version="1"):
    """`groups` is as `[project.entry-points]`, but a class may stand for its own address."""
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, points in groups.items():
        lines += [f"[{group}]", *(f"{point} = {_address(target)}" for point, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    _add_to_path(monkeypatch, folder)


def install_example(monkeypatch, folder, example=EXAMPLE):
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    install(monkeypatch, folder, project["entry-points"], project["name"], project["version"])
    _add_to_path(monkeypatch, example)


def _address(target):
    return target if isinstance(target, str) else f"{target.__module__}:{target.__name__}"


def _add_to_path(monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
