"""Text for the examples: Python's own standard library."""

import ast
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path


def stdlib_functions() -> Iterator[str]:
    """The source of each function and method in the standard library's single-file modules."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            lines = file.readlines()
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.FunctionDef):
                yield "".join(lines[node.lineno - 1 : node.end_lineno])
