"""Run the benchmarks, and write their tables and a plot into docs/performance.md.

The page has a pair of comments for each table, `<!-- name -->` and `<!-- /name -->`. Only what is
between them is rewritten. Each benchmark runs in a process of its own.
"""

import argparse
import importlib
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from release_tests.report import Table, show

PAGE = Path(__file__).parents[1] / "docs/performance.md"
NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def measure(name: str, lengths: Path | None) -> list[Table]:
    return importlib.import_module(f"release_tests.bench_{name}").run(lengths)


def fill(name: str, text: str) -> None:
    place = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    page, found = place.subn(lambda _: f"\n{text}\n\n", PAGE.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{PAGE} has no place for the table {name!r}")
    PAGE.write_text(page, encoding="utf-8")


def setting(lengths: Path | None) -> str:
    kind = "real" if lengths else "generated"
    packages = ", ".join(f"{name} {version(name)}" for name in ("ray", "pyarrow", "numba", "torch"))
    return (
        f"Measured on {os.cpu_count()} cores ({platform.machine()}) without a GPU, with Python "
        f"{platform.python_version()}, {packages}, and {kind} lengths."
    )


def plot(ratios: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{ratio:.1f} x" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlabel="speed-up over the peer, in the same run")
    axes.set_xlim(min(0.9, *ratios.values()), 2 * max(ratios.values()))
    axes.xaxis.set_major_formatter("{x:g} x")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=Path, help="a folder of length histograms")
    parser.add_argument("--only", nargs="+", choices=NAMES, help="these tables alone, and no plot")
    args = parser.parse_args()
    ratios: dict[str, float] = {}
    for name in args.only or NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tables = process.submit(measure, name, args.lengths).result()
        show(tables)
        for table in tables:
            fill(table.name, table.markdown())
            ratios |= table.ratios
    if not args.only:
        fill("setting", setting(args.lengths))
        plot(ratios)


if __name__ == "__main__":
    main()
