import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from analysis.synthetic import by_id, comparison, result, summary, write_folder
from PIL import Image

from replaybench.analysis import charts
from replaybench.analysis.forest import differences_figure
from replaybench.analysis.pages import first_picture
from replaybench.analysis.report import write_report
from replaybench.errors import ReplayBenchError

STRATEGY = r"_<b>$\nope$</b> 策略"
CLASS = "=1+1 <i>$x^$ é"
FIGURES = ["ages", "classes", "compute", "differences", "matrices", "stream"]

# Runs around the page, which allows no script of its own.
INSPECTOR = """<meta charset="utf-8"><iframe src="report.html" width="1200" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    verdict: page.querySelector("#verdict").innerText,
    verdictBottom: page.querySelector("#verdict").getBoundingClientRect().bottom,
    names: all("tbody th").map(cell => cell.textContent),
    images: all("img").map(image => image.naturalWidth > 0),
    addresses: all("[src], [href]").map(link => (link.getAttribute("src") ?? link.getAttribute("href")).slice(0, 5)),
    overflowing: all("html, .scroll").filter(box => box.scrollWidth > box.clientWidth).length,
  });
};</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    accuracies = {"random": [0.7, 0.8, 0.75], STRATEGY: [0.8, 0.901, 0.852], "easy": [0.2, 0.21, None]}
    plan, results = comparison(
        accuracies | {(STRATEGY, "placebo"): accuracies["random"]}, classes=(CLASS, "b"), evaluate_on="validation"
    )
    plan.sections[0].arms[0].paper = {"accuracy": 0.877, "forgetting": 0.1, "train_s": 3.05}
    Image.new("L", (56, 28)).save(folder / "strip.png")
    first = results[plan.sections[0].arms[0].runs[0]]
    first["files"] = {"most-replayed.png": "strip.png", "generated.png": "strip.png", "reconstructions.png": "gone.png"}
    write_folder(folder, plan, results | by_id([result("unplanned")]))
    (folder / "runs" / "cut.json").write_text("{")
    write_report(folder)
    return folder


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_the_page_says_what_its_figures_rest_on(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    for words in ["1 run diverged", "validation data", "1 run outside", "--all", "1 result file that", "87.7"]:
        assert words in page
    assert "the gain survives" in page
    assert "replaybench compare --data toy" in page
    assert "unplanned" not in page
    assert "Measured on validation data" in texts(folder / "figures" / "01-toy-differences.svg")


def test_names_stay_text_in_the_page_and_the_figures(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    for name in (STRATEGY, CLASS):
        assert name not in page
        assert html.escape(name) in page
    for figure in FIGURES:
        assert STRATEGY in texts(folder / "figures" / f"01-toy-{figure}.svg")
    assert CLASS in texts(folder / "figures" / "01-toy-classes.svg")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_opens_alone_in_chromium(folder, tmp_path):
    shutil.copy(folder / "report.html", tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, (tmp_path / "inspector.html").as_uri()], capture_output=True, timeout=180)
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout.decode())[1]))
    assert found["verdict"].startswith(f"{STRATEGY} beats random by 10.10 ± 0.25 points")
    assert found["verdictBottom"] < 400
    assert found["names"][:3] == ["random", STRATEGY, "easy"]
    assert found["images"] == [True] * (len(FIGURES) + 2)
    assert set(found["addresses"]) == {"data:"}
    assert found["overflowing"] == 0


def test_the_forest_plot_draws_each_interval_and_leaves_a_collapse_off_the_scale():
    section = summary({"random": [0.7, 0.8, 0.75], "easy": [0.2, 0.31, 0.25], "mir": [0.71, 0.82, 0.78]})
    (axes,) = differences_figure(section).axes
    _, interval, mean, collapse = axes.lines
    assert interval.get_xdata() == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert mean.get_xdata() == pytest.approx([2])
    assert collapse.get_marker() == "<"
    assert axes.get_xlim()[0] > -2


def test_a_caption_explains_only_the_marks_that_are_drawn(tmp_path):
    marks = ["triangle", "break in the axis", "Bars are", "Bands are"]
    arms = {"random": [0.7, 0.701], "mir": [0.71, 0.712], "easy": [0.2, 0.202]}
    page = write_report(write_folder(tmp_path, *comparison(arms))).read_text(encoding="utf-8")
    assert all(words in page for words in marks)
    arms = {"random": [0.7], "mir": [0.71], ("mir", "placebo"): [0.7]}
    page = write_report(write_folder(tmp_path, *comparison(arms))).read_text(encoding="utf-8")
    assert not any(words in page for words in [*marks, "class-matched"])
    shown, folded = page.split("<summary>1 control of strategies with no established gain")
    assert "<td>placebo" in folded and "<td>placebo" not in shown


def test_no_stale_export_stays_and_the_users_files_do(tmp_path):
    plan, results = comparison({"random": [0.5]}, tasks=1)
    write_folder(tmp_path, plan, results | by_id([result("mir", tasks=1)]))
    write_report(tmp_path, every_run=True, export=True)
    assert (tmp_path / "figures" / "01-toy-differences.pdf").read_bytes().startswith(b"%PDF")
    assert "mir" in (tmp_path / "tables" / "01-toy-results.tex").read_text()
    (tmp_path / "figures" / "01-mine.svg").touch()
    plan.sections[0].title = "../Renamed"
    write_report(write_folder(tmp_path, plan, results))
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {"01-mine.svg"} | {
        f"01-renamed-{figure}.svg" for figure in ("classes", "compute", "matrices", "stream")
    }
    assert not list(tmp_path.glob("tables/*toy*"))


@pytest.mark.parametrize("fate", [None, "missing"])
def test_a_report_without_a_finished_run_says_so(tmp_path, fate):
    write_folder(tmp_path, *comparison({"random": [fate], "mir": [fate], ("mir", "placebo"): [fate]}))
    assert "No run finished" in write_report(tmp_path).read_text(encoding="utf-8")


def test_many_arms_classes_and_tasks_without_a_plan_or_a_baseline(tmp_path):
    classes = [f"class {index}" for index in range(121)]
    runs = [result(f"rule {index}", accuracy=index / 50, tasks=20, classes=classes) for index in range(40)]
    runs[0]["replay"] = None
    page = write_report(write_folder(tmp_path, None, by_id(runs))).read_text(encoding="utf-8")
    assert "rule 39 has the highest mean accuracy, 78.0%" in page
    assert "26 more" in texts(tmp_path / "figures" / "01-toy-stream.svg")


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(ReplayBenchError, match="holds no results"):
        write_report(tmp_path)


@pytest.mark.parametrize("path", ["../private.png", "{outside}/private.png", "link.png", "notes.png", ".", "a\0b"])
def test_only_pictures_inside_the_folder_are_embedded(tmp_path, path):
    out = tmp_path / "out"
    out.mkdir()
    for picture in (tmp_path / "private.png", out / "own.png"):
        Image.new("L", (4, 4)).save(picture)
    (out / "link.png").symlink_to(tmp_path / "private.png")
    (out / "notes.png").write_text("not a picture")
    (arm,) = summary({"random": [0.5, 0.5]}).arms
    arm.finished[0]["files"] = {"generated.png": path.format(outside=tmp_path)}
    arm.finished[1]["files"] = {"generated.png": "own.png"}
    assert first_picture(arm, "generated.png", out).run["spec"]["seed"] == 1


def test_an_arm_has_one_colour_in_every_figure():
    first = summary({"random": [0.5], "mir": [0.6], "entropy": [0.7]})
    second = summary({"random": [0.5], "mir": [0.9], "kmeans": [0.8], "entropy": [0.4]}, baseline="mir")
    palette = charts.palette_of([first, second])

    def colours(section):
        legend = charts.stream_figure(section, palette).legends[0]
        pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
        return {text.get_text(): line.get_color() for text, line in pairs}

    assert colours(first).items() <= colours(second).items() and len(set(colours(second).values())) == 4
