import os
import re
import runpy
from pathlib import Path

import pytest

import replaybench
from replaybench.spec import Spec

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))  # The tutorials' code has tests of its own, with tiny models.


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        assert not re.search(r"^from replaybench\.(?!metrics|parts)", block, flags=re.MULTILINE), "not public"
        exec(compile(block, os.fspath(page), "exec"), namespace)


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not {"src", "tests", "bin", "results"} & set(Path(file).parts), "the wheel's manual lacks this file"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_links_every_page():
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    assert [page for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in manual] == []


def test_the_public_names_and_every_setting_are_documented():
    api, settings = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "settings.md"))
    assert [name for name in replaybench.__all__ if f"`{name}" not in api or not getattr(replaybench, name)] == []
    assert [name for name in Spec.model_fields if f"`{name}`" not in settings] == []


def test_the_recipe_example_remembers_all_three_tasks():
    assert runpy.run_path(os.fspath(ROOT / "examples" / "best_recipe.py"))["main"]() > 0.9
