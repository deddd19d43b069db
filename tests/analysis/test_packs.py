import json
import lzma
import shutil
from pathlib import Path

import pytest

from replaybench import ReplayBenchError, load_results
from replaybench.analysis import packs
from replaybench.analysis.packs import Pack, read_pack, write_pack
from replaybench.analysis.plan import read_plan
from replaybench.analysis.report import write_report
from replaybench.analysis.results import read_results, result_files
from results.archive import take_in, unpack

FOLDER = Path(__file__).parents[1] / "experiments" / "format1"
PACK = Path(__file__).with_name("pack-format-1.jsonl.xz")


def test_a_pack_of_format_1_gives_its_folders_records_and_tables(tmp_path):
    assert load_results(PACK) == load_results(FOLDER)
    folder = write_report(shutil.copytree(FOLDER, tmp_path / "folder")).parent
    assert write_report(shutil.copy(PACK, tmp_path / "packed.jsonl.xz")) == tmp_path / "packed" / "report.html"
    tables = [
        {path.name: path.read_text() for path in (out / "tables").iterdir()} for out in (folder, tmp_path / "packed")
    ]
    assert len(tables[0]) > 3 and tables[0] == tables[1]


def test_pieces_add_up_and_unpack_to_the_folder(tmp_path):
    for number in range(2):
        piece = shutil.copytree(FOLDER, tmp_path / f"piece{number}")
        result_files(piece)[number].unlink()
        take_in(piece, tmp_path / "all.jsonl.xz")
    unpack(tmp_path / "all.jsonl.xz", tmp_path / "out")
    assert (read_plan(tmp_path / "out"), read_results(tmp_path / "out")) == (read_plan(FOLDER), read_results(FOLDER))


def test_runs_outside_the_new_plan_are_left_out(tmp_path):
    whole, target = read_pack(PACK), shutil.copy(PACK, tmp_path / "all.jsonl.xz")
    run = min(whole.results)
    write_pack(tmp_path / "new.jsonl.xz", Pack(whole.plan.early_look({run}), {run: whole.results[run]}))
    take_in(tmp_path / "new.jsonl.xz", target)
    assert read_pack(target).results.keys() == {run}


def with_lines(change):
    lines = [json.loads(line) for line in lzma.decompress(PACK.read_bytes()).splitlines()]
    change(lines)
    return lzma.compress("\n".join(map(json.dumps, lines)).encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PACK.read_bytes()[:-30], "is damaged"),
        (b"runs", "is damaged"),
        (lzma.compress(b""), "not a pack"),
        (lzma.compress(b"[1]"), "not a pack"),
        (with_lines(lambda lines: lines.pop(0)), "not a pack"),
        (with_lines(lambda lines: lines[0].update(format=2)), "has format 2"),
        (with_lines(lambda lines: lines[2]["metrics"].update(accuracy=0.999)), "in line 3 of .* does not agree"),
        (lzma.compress(b" " * (2 << 20)), "limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_pack_is_refused_by_name(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(packs, "_MOST_BYTES", 1 << 20)
    (tmp_path / "bad.jsonl.xz").write_bytes(content)
    with pytest.raises(ReplayBenchError, match=message) as refusal:
        load_results(tmp_path / "bad.jsonl.xz")
    assert "bad.jsonl.xz" in str(refusal.value)
