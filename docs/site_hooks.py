"""Makes links work on the site as they do in a clone, and shows docstring examples as code."""

import re
from pathlib import Path
from typing import Any

from markdown import Extension
from markdown.preprocessors import Preprocessor
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> None:
    outside = {"index.md": ROOT / "README.md"}
    outside |= {name: ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}
    outside |= {f"examples/{path.name}": path for path in ROOT.glob("examples/*.py")}
    for name, path in outside.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)


class Doctests(Extension, Preprocessor):
    def extendMarkdown(self, md: Any) -> None:
        md.preprocessors.register(self, "doctests", 100)

    def run(self, lines: list[str]) -> list[str]:
        fenced = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", "\n".join(lines))
        return fenced.split("\n")


@event_priority(100)  # Before mkdocstrings copies the list.
def on_config(config: Any) -> None:
    config.markdown_extensions.append(Doctests())
