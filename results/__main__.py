"""Rewrites the manual's tables, its pictures and the figures in its sentences, from the packs in results/."""

import argparse
from pathlib import Path

from replaybench.analysis.drawing import house_style, rendered
from replaybench.analysis.forest import differences_figure
from replaybench.analysis.packs import SUFFIX
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically
from results.archive import take_in, unpack
from results.fine_tuning import shown as fine_tuning
from results.pages import PAGES, ROOT, rebuilt
from results.tables import HERE, pack_of, section

parser = argparse.ArgumentParser(prog="bin/results", description=__doc__)
parser.add_argument("sources", nargs="*", type=Path, help="output folders or packs to take in first, by their names")
parser.add_argument("--unpack", metavar="NAME", help="only put a pack's runs into results/NAME, to carry on there")
arguments = parser.parse_args()
try:
    if arguments.unpack:
        unpack(pack_of(arguments.unpack), HERE / arguments.unpack)
        parser.exit()
    for source in arguments.sources:
        take_in(source, pack_of(source.name.removesuffix(SUFFIX)))
    for page in PAGES:
        write_atomically(page, rebuilt(page))
except ReplayBenchError as error:
    parser.exit(1, f"error: {error}\n")
with house_style():
    figure = differences_figure(section("mnist-strategies"))
    assert figure is not None
    write_atomically(ROOT / "docs" / "mnist-differences.svg", rendered(figure, "svg", "differences"))
    write_atomically(ROOT / "docs" / "old-against-new.svg", rendered(fine_tuning.figure(), "svg", "tuning"))
