"""Rewrites the manual's tables, and the README's picture, from the result files."""

from replaybench.analysis.drawing import house_style, rendered
from replaybench.analysis.forest import differences_figure
from replaybench.files import write_atomically
from results.pages import PAGES, ROOT, rebuilt
from results.tables import section

for page in PAGES:
    write_atomically(page, rebuilt(page))
with house_style():
    figure = differences_figure(section("mnist-strategies"))
    assert figure is not None
    write_atomically(ROOT / "docs" / "mnist-differences.svg", rendered(figure, "svg", "differences"))
