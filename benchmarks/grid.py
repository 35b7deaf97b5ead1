#!/usr/bin/env python3
"""Times the grid of shapes, and compares moekit with the floor of an H100 and with other engines.

By default `moekit bench` times moekit alone, and the peers' times are recorded ones. With --peers, moekit and
the installed peers run in this process, on the same tensors.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from comparison import program, results, tables
from comparison.cells import FLOPS_PER_US, ROOT, BadInputError, Cell, check_zipf, read_grid, select

MOST_TIME_MS = 600_000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--format", default="bf16", help=f"any of {','.join(FLOPS_PER_US)} (default: bf16)")
    option("--shapes", help="presets, or EXPERTSxTOP_KxHIDDENxINTER, separated by commas (default: the grid)")
    option("--tokens", help="counts, separated by commas (default: the grid)")
    option("--peers", nargs="?", const="all", metavar="NAMES", help="run these too (default: all installed)")
    option("--zipf", type=float, metavar="A", help="Zipf routing with this exponent, in place of uniform")
    option("--batch-invariant", action="store_true", help="time moekit in that mode")
    option("--time-ms", type=float, help="how long each engine is replayed in a cell (default: 100)")
    option("--device", help="cpu, cuda or cuda:N (default: the first GPU, or the CPU)")
    option("--against", type=Path, nargs="+", metavar="PATH", help="a saved run, in place of the peers")
    option("--markdown", action="store_true", help="print the tables as Markdown")
    option("--docs", type=Path, metavar="PAGE", help="write the table into this page, and the plot beside it")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path, metavar="DIR", help="keep each shape's JSON here")
    files.add_argument("--load", type=Path, nargs="+", metavar="PATH", help="read saved JSON; run nothing")
    option = parser.add_argument_group("without --peers").add_argument
    option("--tactic", default="auto", help="as for `moekit bench`, such as auto,all")
    option("--program", default=str(ROOT / "build/moekit"))
    option("--timeout", type=float, default=300, help="seconds for each shape (default: 300)")
    option("--details", action="store_true", help="also measure the stages and the ceilings")
    option("bench", nargs="*", help="after --, more options for `moekit bench`")

    arguments = parser.parse_args()
    if not set(arguments.format.split(",")) <= set(FLOPS_PER_US):
        parser.error(f"--format takes {', '.join(FLOPS_PER_US)}, got '{arguments.format}'")
    if arguments.time_ms is not None and not 0 < arguments.time_ms <= MOST_TIME_MS:
        parser.error(f"--time-ms must be above 0 and at most {MOST_TIME_MS}, got {arguments.time_ms}")
    if arguments.peers and (arguments.tactic != "auto" or arguments.details or arguments.bench):
        parser.error(
            "--tactic, --details and options after -- are for `moekit bench`, which --peers does not run"
        )
    if arguments.peers and arguments.against:
        parser.error("--against takes the place of --peers")
    return arguments


def measure(cells: list[Cell], arguments: argparse.Namespace, folder: Path) -> tuple[list[Path], bool]:
    """Returns the files of results, and whether the run ended well."""
    if arguments.load:
        return arguments.load, True
    folder.mkdir(parents=True, exist_ok=True)
    if not arguments.peers:
        return program.run(cells, arguments, folder)
    from comparison import live

    return live.run(cells, arguments, folder), True


def print_tables(cells: list[Cell], markdown: bool) -> None:
    render = tables.as_markdown if markdown else tables.as_text
    if len({row["tactic"] for cell in cells for row in cell.rows}) > 1:
        print(render(tables.tactic_table(cells)), end="\n\n")
    if any(cell.peer_rows for cell in cells):
        print(render(tables.engine_table(cells)), "", *tables.peer_notes(cells), "", sep="\n")
    print(render(tables.cell_table(cells)), render(tables.mean_table(cells)), "", sep="\n\n", end="")


def report(weight_format: str, arguments: argparse.Namespace) -> bool:
    """Returns False if anything failed."""
    grid = read_grid(weight_format)
    cells = select(grid, arguments.shapes, arguments.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        files, passed = measure(cells, arguments, arguments.save or Path(scratch))
        conditions = results.load(files, cells)
    if not any(cell.rows for cell in cells):
        raise BadInputError(f"there is no result for any {weight_format} cell")
    if arguments.against:
        results.set_against(arguments.against, cells)

    if "," in arguments.format:
        print(f"\n{weight_format}\n")
    print_tables(cells, arguments.markdown)
    print(tables.summary(cells) if arguments.against else tables.verdict(grid, conditions.differences))
    if arguments.docs:
        from comparison.page import write_section

        name = write_section(arguments.docs, cells, grid, conditions)
        print(f"wrote the section {name} of {arguments.docs}", file=sys.stderr)
    return passed and all(row["status"] != "failed" for cell in cells for row in cell.rows + cell.peer_rows)


def main() -> int:
    arguments = parse_arguments()
    try:
        check_zipf(arguments.zipf)
        outcomes = [report(name, arguments) for name in dict.fromkeys(arguments.format.split(","))]
    except (BadInputError, OSError, ModuleNotFoundError) as error:
        print(f"grid.py: {error}", file=sys.stderr)
        return 2
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
