"""Gathers the site's sources in one folder, and has Sphinx build them strictly."""

import shutil
import sys
from pathlib import Path

from sphinx.cmd.build import build_main

from docs.site import pages, reference


def build(root: Path, output: Path) -> bool:
    """Build the manual of the checkout `root` in `output/site`. False if a link is broken or a docstring is missing."""
    source, site = output / "site-source", output / "site"
    for folder in source, site:
        shutil.rmtree(folder, ignore_errors=True)

    chapters = reference.chapters()
    texts = pages.gather(root, source) | {f"docs/reference/{chapter.name}.md": chapter.text() for chapter in chapters}
    texts["docs/reference.md"] += pages.contents(f"reference/{chapter.name}" for chapter in chapters)
    for name, text in texts.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text, encoding="utf-8")

    undocumented = [name for chapter in chapters for name in chapter.undocumented()]
    for name in undocumented:
        print(f"{name} is public, and has no docstring", file=sys.stderr)
    options = ["--quiet", "--fail-on-warning", "--conf-dir", Path(__file__).parent, "--doctree-dir", source / ".cache"]
    return build_main([*map(str, options), str(source), str(site)]) == 0 and not undocumented
