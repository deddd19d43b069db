"""Texts and other targets, and the formats that must all give the same data."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.builders import labels, notes, read, refusal, write
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybench.data import inspection
from replaybench.data.dataset import TEST
from replaybench.data.formats import json_records
from replaybench.errors import ReplayBenchError


def write_xlsx(path, **sheets):
    def cell(value):
        if isinstance(value, str | list):
            return f'<c t="inlineStr"><is><t>{escape(str(value))}</t></is></c>'
        return "<c/>" if value is None else f"<c><v>{value}</v></c>"

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationship Id="{}" Type="' + kind + '/{}" Target="{}"/>'
    links = "".join(link.format(name, "worksheet", f"worksheets/{name}.xml") for name in sheets)
    listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    with zipfile.ZipFile(path, "w") as book:
        root = link.format("a", "officeDocument", "xl/workbook.xml")
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>')
        for name, rows in sheets.items():
            cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    return path


def in_every_format(folder, columns):
    rows, text = list(zip(*columns.values(), strict=True)), io.StringIO()
    csv.writer(text).writerows([columns, *rows])
    yield write(folder / "a.csv", text.getvalue())
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    yield write(folder / "a.jsonl", "\n".join(map(json.dumps, records)))
    yield write(folder / "a.json", json.dumps(records, indent=1))
    yield write_xlsx(folder / "a.xlsx", s=[["A title"], [], columns, *rows])
    pq.write_table(pa.table(columns), folder / "a.parquet")
    yield folder / "a.parquet"


@settings(max_examples=15)
@given(st.lists(st.none() | st.floats(-1e6, 1e6, width=32), min_size=5, max_size=5), st.integers(-9, 9))
def test_every_format_gives_the_same_features(tmp_path_factory, numbers, label):
    numbers = [0.5, *numbers]
    columns = {"a": numbers, "ok": ["yes", "no"] * 3, "task": ["2024-01-05"] * 6, "label": [label, 10] * 3}
    found = [read(path, group_column="none") for path in in_every_format(tmp_path_factory.mktemp("t"), columns)]
    for dataset in found:
        assert np.array_equal(dataset.x, found[0].x, equal_nan=True) and dataset.task_names == ("2024-01-05",)
        assert all(wanted in (None, x) for wanted, x in zip(numbers, dataset.x[:, 0].tolist(), strict=True))
        assert labels(dataset) == [str(label), "10"] * 3


@settings(max_examples=15)
@given(st.lists(st.text('aé猫 ,;|"\n\t\\', max_size=9).map("<{}>".format), min_size=4, max_size=4, unique=True))
def test_every_format_gives_the_same_texts(tmp_path_factory, texts):
    for path in in_every_format(tmp_path_factory.mktemp("t"), {"id": [7, 3, 9, 1], "ask": texts, "y": [*"pqpq"]}):
        dataset = read(path)
        assert [text.decode() for text in dataset.x] == texts and labels(dataset) == [*"pqpq"]


def test_choosing_and_joining_texts(tmp_path):
    rows = "A,one,p\nB,,q\n,,q\nNA,three,p\nD,four,q\n"
    path = write(tmp_path / "data.csv", "title,body,label\n" + rows)
    assert "'title', 'body'; choose a text with --set text_column=NAME" in refusal(path)
    dataset = read(path, text_column=("body", "title"))
    assert dataset.x.tolist() == [b"one\nA", b"B", b"three\nNA", b"four\nD"] and "no text are left out: 1" in notes(
        dataset
    )
    assert "4 texts in 2 classes" in inspection.overview(dataset)
    assert "--set categories=one-hot does not apply" in refusal(path, text_column=("body",), categories="one-hot")
    assert read(write(path, "title,text,label\n" + rows.replace("B,", "B,two"))).x[1] == b"two"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"a": 1, "label": 0}\n{"a": 2, "label": 1}\n' * 2 + '\n{"a": "x", "label": 1}', "line 6, column 'a': 'x'"),
        ('{"a": 1, "label": 0}\n{"a": 1, "label": 1\n{"a": 2, "label": 1}\n', "line 2 is not a JSON object"),
        ('{"a": 1, "label": 0}\n{"a": -Infinity, "label": 1}\n' * 2, "line 2, column 'a': '-inf'"),
        ('[{"a": 1, "label": 0},\n[1, 0]]', "line 2 is not a JSON object"),
        ('[{"a": 1, "label": 0},\n{"a": 2, "label": 1}', "no comma or closing bracket after the record in line 2"),
        ('[{"a": 1, "label": 0},\n\n{"a": 2, "label": 1,}]', "line 3 is not a JSON object"),
        pytest.param(json.dumps({"v": [1] * 100_001}), "line 1 has more than the limit of 100,000", id="wide"),
        pytest.param('{"a": ' * 40 + "1" + "}" * 40, "line 1 is nested too deeply", id="deep"),
        pytest.param('{"a": ' + "[" * 100_000, "line 1 is nested too deeply", id="deeper"),
        pytest.param("".join(f'{{"w": {{"k{n}": 1}}}}\n' for n in range(8000)), "different keys by line", id="keys"),
        (
            '\n{"a": "1", "label": 0}\n{"a": "2", "label": 1}\n' * 2 + '{"a": "x", "label": 1}',
            "line 7, column 'a': 'x'",
        ),
    ],
)
def test_bad_json_lines_are_named(tmp_path, content, expected):
    assert expected in refusal(write(tmp_path / "data.jsonl", content))


@pytest.mark.parametrize("batch", [1, 70, 1 << 21])
def test_json_records_may_differ_in_keys_and_types(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(json_records, "_BATCH_CHARACTERS", batch)
    records = [
        {"a": 1, "v": [1, 2], "label": "p"},
        {"a": 2.5, "v": [3, 4.5], "size": {"cm": 7}, "label": 1},
        {"a": "n/a", "v": [0, 0], "size": {"cm": 7}, "label": 1},
        {"label": "p", "a": 4, "v": [5, 6], "size": {"cm": 8}},
        {"a": 5, "v": [7, 8], "size": {"cm": 9.5}, "label": 1},
        {"a": 6, "v": [9, 9], "size": {"cm": 1}, "label": "p"},
    ]
    dataset = read(write(tmp_path / "data.jsonl", "\n".join(map(json.dumps, records))), missing="drop")
    assert dataset.x.tolist() == [[2.5, 3, 4.5, 7], [4, 5, 6, 8], [5, 7, 8, 9.5], [6, 9, 9, 1]]
    assert labels(dataset) == ["1", "p"] * 2


def test_a_long_text_and_half_an_emoji_in_json_are_read(tmp_path):
    rows = [
        json.dumps({"text": text, "label": row % 2}) for row, text in enumerate(["a" * 2_000_000, "b\ud83d", *"cd"])
    ]
    assert read(write(tmp_path / "data.jsonl", "\n".join(rows))).x[1:].tolist() == [b"b?", b"c", b"d"]


def test_pythons_nan_in_json_lines_is_missing(tmp_path):
    rows = [json.dumps({"a": a, "label": 'a "NaN"' * (row % 2) + "."}) for row, a in enumerate([2, np.nan, 2, 2])]
    dataset = read(write(tmp_path / "data.jsonl", "\n".join(rows)))
    assert np.isnan(dataset.x[:, 0]).tolist() == [False, True, False, False] and dataset.class_names == (
        ".",
        'a "NaN".',
    )


def test_the_sheet_that_holds_the_samples_is_read(tmp_path):
    data = [["a", "label"], *([row + 0.5, "pq"[row % 2]] for row in range(6))]
    about = [["Exported in May"], ["Column", "Meaning"], ["label", "the kind"], ["a", "a length"], ["b", "gone"]]
    assert read(write_xlsx(tmp_path / "a.xlsx", Notes=about, Data=data)).x.shape == (6, 1)
    path = write_xlsx(tmp_path / "b.xlsx", Notes=about, May=data, June=data[:5])
    assert "sheets 'May', 'June' holds the samples; choose with --set worksheet=NAME" in refusal(path)
    assert len(read(path, worksheet="June").y) == 4 and "did you mean 'June'" in refusal(path, worksheet="Jun")


def test_an_empty_vector_is_missing_and_a_short_one_is_refused(tmp_path):
    def tables(odd):
        vectors = [[0.5, 1.5], odd, [0.25, 2.5], [1.5, 3.5], [2.5, 4.5], [3.5, 5.5]]
        return list(in_every_format(tmp_path, {"v": vectors, "age": [30, 40, 50, 30, 20, 9], "label": [*"pqpqpq"]}))

    for path in tables([]):
        assert read(path, missing="drop").x[:2].tolist() == [[0.5, 1.5, 30], [0.25, 2.5, 50]]
        assert read(path).x.shape == (6, 3)
    for path in tables([0.5]):
        assert "column 'v': has 1 numbers, but most have 2" in refusal(path)
        assert read(path, drop_columns=("v",)).x.shape == (6, 1)


def test_an_embedding_beside_its_text_is_the_sample_but_tokens_are_not(tmp_path):
    def table(vector):
        rows = [json.dumps({"text": f"say {row}", "v": vector(row), "label": row % 2}) for row in range(6)]
        return write(tmp_path / "data.json", f"[{','.join(rows)}]")

    assert read(table(lambda row: [row, 0.5])).x[1].tolist() == [1, 0.5]
    assert "has 1 numbers, but most have 2" in refusal(table(lambda row: [row + 0.5] * (1 + (row > 0))))
    assert read(table(lambda row: [7] * (1 + row))).x[1] == b"say 1"


def test_a_vector_of_quoted_numbers_is_a_vector(tmp_path):
    rows = [json.dumps({"v": [f"{row}.5", "2"], "a": row % 3, "label": row % 2}) for row in range(4)]
    assert read(write(tmp_path / "data.jsonl", "\n".join(rows))).x[1].tolist() == [1.5, 2, 1]


def test_texts_that_share_a_long_beginning_stay_different(tmp_path):
    texts = [f"{'same words ' * 1000}{row}" for row in range(4)]
    assert [text.decode() for text in read((texts, [0, 1, 0, 1])).x] == texts
    assert "differ only after their first 131,072 bytes" in refusal((["a" * 140_000 + t for t in texts], [0, 1, 0, 1]))


def test_regression(tmp_path):
    rows = [f"{row % 4};week {(10, 9)[row // 5]};{row},25;-{row}\n" for row in range(10)]
    path = write(tmp_path / "data.csv", "a;when;target;loss\n" + "".join(rows) + "1;week 9;NA;2\n")
    assert "use --set target=regression" in refusal(path)
    dataset = read(path, target="regression", label_column="loss,target", task_column="when")
    assert dataset.targets.tolist() == [[-row, row + 0.25] for row in range(10)] and dataset.x.shape == (10, 1)
    assert dataset.target_names == ("loss", "target") and dataset.task_names == dataset.class_names == (
        "week 9",
        "week 10",
    )
    assert dataset.y.tolist() == dataset.task.tolist() == [1] * 5 + [0] * 5 and sorted(
        dataset.y[dataset.part == TEST]
    ) == [0, 1]
    assert inspection.target_rows(dataset)[1][0][0] == "loss"
    assert read(path, target="regression").task_names == ("all",)
    assert "'when': holds text" in refusal(path, target="regression", label_column="when")


@pytest.mark.parametrize(
    "cells",
    [
        ("cat|dog", "", "dog", "ant|cat"),
        ('"cat, dog"', "", "dog", '"ant,cat"'),
        ("cat dog", "", "dog", "ant cat"),
        ("\"['cat', 'dog']\"", "[]", "['dog']", "['ant' 'cat']"),
        ("0,1,1", "0,0,0", "0,0,1", "1,1,0"),
    ],
)
def test_several_labels_at_once(tmp_path, cells):
    header = "text,ant,cat,dog\n" if cells[0][0] == "0" else "text,tags\n"
    path = write(tmp_path / "data.csv", header + "".join(f"say {row},{cell}\n" for row, cell in enumerate(cells)))
    dataset = read(path, target="multi-label")
    assert (dataset.kind, dataset.target_names, dataset.targets.dtype) == ("text", ("ant", "cat", "dog"), np.float32)
    assert dataset.targets.tolist() == [[0, 1, 1], [0, 0, 0], [0, 0, 1], [1, 1, 0]]


def test_a_label_that_is_neither_0_nor_1_is_refused(tmp_path):
    path = write(tmp_path / "data.csv", "a,p,q\n0.5,1,0\n1.5,1,-1\n")
    assert "line 3, column 'q': -1 is not 0 or 1" in refusal(path, target="multi-label", label_column="p,q")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx", "a.parquet"])
def test_a_damaged_table_is_read_or_refused_in_one_line(tmp_path, name):
    list(in_every_format(tmp_path, {"a": [1.5, None, 3, 4], "b": ["x y", 'y,"', "x", "x"], "label": [*"pqpq"]}))
    content, rng = (tmp_path / name).read_bytes(), np.random.default_rng(0)
    for place in rng.integers(len(content), size=25):
        path = write(tmp_path / str(place) / name, content[:place] + rng.bytes(rng.integers(3)) + content[place + 1 :])
        try:
            read(path)
        except ReplayBenchError as error:
            assert name in str(error) and "\n" not in str(error)
