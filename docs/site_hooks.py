"""Adds the README and the examples to the site, and makes links work there as in a clone."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> None:
    outside = {"index.md": ROOT / "README.md"}
    outside |= {name: ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}
    outside |= {f"examples/{path.name}": path for path in ROOT.glob("examples/*.py")}
    for name, path in outside.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """On the site, the pages of docs/ lie beside the README and the examples."""
    above = r"\.\./(?=(\.\./)?(examples/|CHANGELOG|CONTRIBUTING))"
    return re.sub(rf"\]\((docs/|{above})", "](", markdown)
