"""Turns the Markdown that GitHub shows into the site's pages.

The README becomes the home page, and its table of pages becomes the menu. On GitHub a page can link to any file of the
repository, so each such file gets a page that shows it. A link to nothing is left as it is, for Sphinx to report.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LANGUAGES = {".py": "python", ".toml": "toml", ".yaml": "yaml", ".yml": "yaml", ".json": "json", ".md": "markdown"}
FENCE = "`" * 8  # longer than any in a file that is shown


def gather(root: Path, source: Path) -> dict[str, str]:
    """Return each page's text by its path in the site, and copy the pictures to `source`."""
    root = root.resolve()
    manual = {root / "README.md": "index.md"} | {page: f"docs/{page.name}" for page in root.glob("docs/*.md")}
    texts = {}

    def link_to(folder: Path, target: str) -> str:
        path = (folder / target).resolve()
        if not (path.exists() and path.is_relative_to(root)):
            return target
        name = path.relative_to(root).as_posix()
        if path.suffix == ".png":
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, source / name)
            return target
        if path not in manual:
            texts[f"files/{name}.md"] = _listing(path, name)
        return "/" + manual.get(path, f"files/{name}.md")

    for page, name in manual.items():
        text = page.read_text(encoding="utf-8")
        texts[name] = LINK.sub(lambda link, folder=page.parent: link_to(folder, link[0]), text)
    texts["index.md"] += _menu(texts["index.md"])
    return texts


def contents(pages: Iterable[str], *options: str) -> str:
    """A table of contents, which also puts these pages in the menu."""
    return "\n".join(["", "```{toctree}", ":maxdepth: 1", *options, "", *pages, "```", ""])


def _menu(readme: str) -> str:
    """One section for each row of the README's table. Sphinx reports a page that is in none."""
    rows = re.findall(r"^\| (\w[^|]*) \| (.*) \|$", readme.partition("\n## The manual\n")[2], re.MULTILINE)
    seen, sections = set(), []
    for caption, links in rows:
        pages = [page for page in dict.fromkeys(re.findall(r"\]\((/docs/[^)#]+)\.md\)", links)) if page not in seen]
        seen.update(pages)
        sections.append(contents(pages, ":hidden:", f":caption: {caption}"))
    return "".join(sections)


def _listing(path: Path, name: str) -> str:
    """A page that shows a file, or the files in a folder. It is kept out of the menu and of searches."""
    text = f"---\norphan: true\nno-search: true\n---\n\n# `{name}`\n"
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.is_file():
            language = "docker" if file.name == "Dockerfile" else LANGUAGES.get(file.suffix, "text")
            heading = "" if file == path else f"\n## `{file.name}`\n"
            text += f"{heading}\n{FENCE}{language}\n{file.read_text(encoding='utf-8')}{FENCE}\n"
    return text
