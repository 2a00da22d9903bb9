"""Run the benchmarks, and write their tables into docs/performance.md, and the README's figures.

The page has a comment before each table, `<!-- name -->`, and only that paragraph is
rewritten. Each benchmark runs in a process of its own.
"""

import argparse
import compileall
import importlib
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from release_tests.headlines import headlines
from release_tests.report import Table, fill, show

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def measure(name: str, lengths: Path | None) -> list[Table]:
    return importlib.import_module(f"release_tests.bench_{name}").run(lengths)


def setting(lengths: Path | None) -> str:
    kind = "real" if lengths else "generated"
    packages = ", ".join(f"{name} {version(name)}" for name in ("ray", "pyarrow", "numba", "torch"))
    return (
        f"Measured on {os.cpu_count()} cores ({platform.machine()}) without a GPU, with Python "
        f"{platform.python_version()}, {packages}, and {kind} lengths."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=Path, help="a folder of length histograms")
    parser.add_argument("--only", nargs="+", choices=NAMES, help="these tables alone")
    args = parser.parse_args()
    os.environ["RAY_EQUAL_SPLIT_CACHE"] = "off"  # Each run is a job's first start.
    compileall.compile_dir(ROOT / "ray_equal_split", quiet=1)  # As pip does when it installs.
    for name in args.only or NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tables = process.submit(measure, name, args.lengths).result()
        show(tables)
        for table in tables:
            fill(PAGE, table.name, table.markdown())
    if not args.only:
        fill(PAGE, "setting", setting(args.lengths))
    fill(ROOT / "README.md", "figures", headlines(PAGE))


if __name__ == "__main__":
    main()
