"""The site's builder, on a small manual and the real reference."""

import re

import pytest

import holdoff
from docs.site.build import build

README = """# holdoff

## The manual

| | |
|---|---|
| Start | [Guide](docs/guide.md), [reference](docs/reference.md) |
"""


@pytest.fixture
def root(tmp_path):
    files = {
        "README.md": README,
        "docs/guide.md": "# Guide\n\n## Zebra\n\n[Here](#zebra), [home](../README.md), [a file](../policies/a.toml)\n",
        "docs/reference.md": "# Reference\n",
        "policies/a.toml": "# the shipped policy\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_sound_manual_builds_a_site_that_stands_alone(root):
    assert build(root, root / "build")
    site = root / "build/site"
    assert 'href="../files/policies/a.toml.html"' in (site / "docs/guide.html").read_text()
    assert "the shipped policy" in (site / "files/policies/a.toml.html").read_text()
    assert "zebra" in (site / "searchindex.js").read_text()
    pages = "".join(page.read_text() for page in site.rglob("*.html"))
    assert [name for name in holdoff.__all__ if f'id="holdoff.{name}"' not in pages] == []
    assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', pages)


@pytest.mark.parametrize("target", ["lost.md", "../examples/lost.py", "reference.md#lost", "#lost"])
def test_a_broken_link_fails(root, capfd, target):
    (root / "docs/guide.md").write_text(f"# Guide\n\n[A link]({target})\n")
    assert not build(root, root / "build")
    assert "lost" in capfd.readouterr().err


def test_a_page_that_the_readme_does_not_list_fails(root, capfd):
    (root / "docs/unlisted.md").write_text("# Unlisted\n")
    assert not build(root, root / "build")
    assert "unlisted.md" in capfd.readouterr().err


def test_a_public_name_with_no_docstring_fails(root, capfd, monkeypatch):
    monkeypatch.setattr(holdoff.load, "__doc__", None)
    monkeypatch.setattr(holdoff.Tracker.failed, "__doc__", None)
    assert not build(root, root / "build")
    assert capfd.readouterr().err.splitlines() == [
        "holdoff.Tracker.failed is public, and has no docstring",
        "holdoff.load is public, and has no docstring",
    ]
