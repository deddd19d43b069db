import gzip

import numpy as np
import pytest
from data.builders import HTML, labels, notes, read, refusal, write, write_image

from replaybench.data.dataset import TEST, TRAIN

PLAIN = "a,b,label\n1.5,-2,thé\n1234.25,4,tea\n5,0.125,thé\n7,8,tea\n"
VALUES = [[1.5, -2], [1234.25, 4], [5, 0.125], [7, 8]]
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def with_column(name, *cells):
    return "".join(f"{cell},{line}\n" for cell, line in zip((name, *cells), PLAIN.splitlines(), strict=True))


FORMS = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "utf-16 tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-32": PLAIN.encode("utf-32"),
    "gzip": gzip.compress(PLAIN.encode()),
    "decimal commas": GERMAN,
    "thousands points": "sep=;\n" + GERMAN.replace("1234", "1.234"),
    "thousands commas": PLAIN.replace("1234.25", '"1,234.25"'),
    "title": "Tea, measured\nExported;today;\n;;\n" + GERMAN,
    "blank rows": "\n" + PLAIN.replace("\n", "\n,,\n\n"),
    "spaces and empty columns": "".join(f", {line.replace(',', ' , ')},\n" for line in PLAIN.splitlines()),
    "other label name": PLAIN.replace("label", "Class"),
    "y as a feature": PLAIN.replace("a,b,", "x,y,"),
    "numeric header": PLAIN.replace("a,b,", "400.5,410.5,"),
    "repeated header": PLAIN.replace("5,0.125", "a,b,label\n5,0.125"),
    "ragged empty cells": PLAIN.replace("4,tea", "4,tea,,"),
    "spaces before quotes": with_column("place", *['"Ely, UK"'] * 4)
    .replace(",t", ', "t')
    .replace("a\n", 'a"\n')
    .replace("é", 'é"'),
    "aligned with spaces": "".join(f"  {line.replace(',', '   ')} \n" for line in PLAIN.splitlines()),
    "R's write.table": with_column("", '"1"', '"2"', '"3"', '"4"')
    .replace(",", " ")
    .replace(" a b label", '"a" "b" "label"'),
    "old mac": PLAIN.replace("\n", "\r").removesuffix("\r"),
    "decomposed": PLAIN.replace("é", "e\u0301"),
    "a total": PLAIN + "1247.75,10,\n",
    "sizes": with_column("size", "S", "2XL", "M", "L"),
    "ordinals": with_column("grade", "11th", "9th", "1st", "11th"),
    "dates": with_column("day", "01.03.2024", "02.03.2024", "", "03.03.2024"),
    "pandas index": with_column("", 0, 1, 2, 3),
    "grouped row numbers": with_column("No.", 17, '"1,004"', '"1,099"', 3),
    "id": with_column("SampleID", 17, 4, 99, 3),
    "remarks": with_column("remarks", "checked", "", "2024-01-05", "see row 1"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms(tmp_path, form):
    dataset = read(write(tmp_path / "data.CSV", FORMS[form]))
    assert dataset.kind == "features" and dataset.x.tolist() == VALUES and labels(dataset) == ["thé", "tea"] * 2


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "thé"), ("cp1251", "чай"), ("gbk", "绿茶"), ("shift_jis", "おちゃ")]
)
def test_another_encoding_is_named_and_never_guessed(tmp_path, encoding, name):
    path = write(tmp_path / "data.csv", PLAIN.replace("thé", name).encode(encoding))
    assert "is not UTF-8 text" in refusal(path) and "--set encoding=cp1252 (Excel's" in refusal(path)
    assert labels(read(path, encoding=encoding)) == [name, "tea"] * 2
    assert labels(read(write(path, PLAIN.encode("utf-8-sig")), encoding=encoding))[0] == "thé"


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64", "a\0"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    assert "unknown encoding" in refusal(write(tmp_path / "data.csv", PLAIN), encoding=encoding)


def test_a_text_that_spills_into_unnamed_columns_is_whole(tmp_path):
    rows = [f"{'pq'[row % 2]},see you at {row},,," for row in range(8)]
    rows[3:5] = "q,call today,for a prize,,", "p,a short row"
    dataset = read(write(tmp_path / "spam.csv", "\n".join(["v1,v2,,,", *rows])), label_column="v1")
    assert dataset.x[2:5].tolist() == [b"see you at 2", b"call today,for a prize", b"a short row"]


def test_a_last_column_that_lacks_only_its_name_is_used(tmp_path):
    dataset = read(write(tmp_path / "data.csv", "label,a,\np,1,2.5\nq,2,3.5\np,3,4.5\nq,4,5.5\n"))
    assert dataset.x[:, 1].tolist() == [2.5, 3.5, 4.5, 5.5] and dataset.columns[2] == ("column 3", "feature")


@pytest.mark.parametrize(
    "texts",
    [['"Keep smiling', "b", "c", "d"], ['"Keep', "b", 'smiling"', "d"], ['"Hi" she said', '"Ho"', 'a "" b', "d"]],
)
def test_a_tsv_without_quoting_keeps_its_quotation_marks(tmp_path, texts):
    rows = "".join(f"{'pq'[row % 2]}\t{text}\n" for row, text in enumerate(texts))
    assert [text.decode() for text in read(write(tmp_path / "data.tsv", "label\ttext\n" + rows)).x] == texts


def test_a_tsv_with_quoting_is_unquoted(tmp_path):
    path = write(tmp_path / "data.tsv", 'label\ttext\np\t"two\nlines"\nq\t"a ""b"""\np\tc\nq\td\n')
    assert read(path).x.tolist() == [b"two\nlines", b'a "b"', b"c", b"d"]


def test_a_table_of_many_blocks(tmp_path):
    rows = [f"{row}.5,{row % 7},x,{'pq'[row % 2]}" for row in range(30_000)]
    rows[9] += ",,"
    rows[200] = '200.5,4,"two\nlines",p'
    rows[29_000] = "29000.5,6,é,p"

    def table():
        return write(tmp_path / "data.csv", "\n\n".join(["a,b,note,label", *rows]))

    assert read(table(), drop_columns=("note",)).x.tolist() == [[row + 0.5, row % 7] for row in range(30_000)]
    rows[300] = f"300.5,6,{'x' * 3_000_000},p"
    rows[29_500] = "oops,1,x,p"
    assert "line 59004, column 'a': 'oops'" in refusal(table(), drop_columns=("note",))


def test_a_small_file_with_an_end_of_file_mark(tmp_path):
    assert read(write(tmp_path / "data.csv", PLAIN.replace("é", "e") + "\x1a")).x.tolist() == VALUES


def test_columns_that_are_left_out_are_noted(tmp_path):
    rows = "".join(f"{101 + row},{row % 3},x{row},{row // 3}\n" for row in range(6))
    dataset = read(write(tmp_path / "data.csv", "sample,body_mass_index,site,label\n" + rows))
    assert dataset.x.tolist() == [[0], [1], [2]] * 2
    assert "count rows, so they are not features: 'sample'" in notes(dataset)
    assert "other text, so they are not features: 'site'" in notes(dataset)


def test_a_second_label_column_is_no_feature(tmp_path):
    path = write(tmp_path / "data.csv", with_column("target", 0, 1, 0, 1))
    dataset = read(path, label_column="label")
    assert dataset.x.tolist() == VALUES and "other labels, so they are not used: 'target'" in notes(dataset)


def test_choosing_the_label_column(tmp_path):
    path = write(tmp_path / "named.csv", PLAIN.replace("label", "Kind of tea"))
    assert "'Kind of tea'; choose one with --set label_column=" in refusal(path)
    assert read(path, label_column="kind of tea").x.tolist() == VALUES
    path = write(tmp_path / "bare.csv", "10,0,255\n2,1,254\n10.0,2,253\n2,3,252\n")
    assert "--set label_column=" in refusal(path)
    dataset = read(path, label_column="first")
    assert dataset.x[:, 1].tolist() == [255, 254, 253, 252] and dataset.y.tolist() == [1, 0, 1, 0]
    assert len(read(write(tmp_path / "yes.csv", "1,2,n\n3,4,y\n5,6,n\n7,8,y\n"), label_column="last").y) == 4


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,250", 1250, 1.25), ("1.250", 1.25, 1250)])
def test_thousands_or_decimals_is_never_guessed(tmp_path, cell, point, comma):
    path = write(tmp_path / "data.csv", "a;label\n" + f"{cell};p\n7;q\n" * 2)
    message = refusal(path)
    assert f"line 2, column 'a': {cell}" in message and "--set decimal=point|comma" in message
    assert [read(path, decimal=decimal).x[0, 0] for decimal in ("point", "comma")] == [point, comma]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (PLAIN.replace("0.125", "oops"), "line 4, column 'b': 'oops'"),
        (with_column("note", '"a\nb"', "c", "d", "e").replace("0.125", "12x"), "line 5, column 'b': '12x'"),
        ("title\n\n" + PLAIN.replace("\n", "\n\n \n").replace("0.125", "12x"), "line 12, column 'b': '12x'"),
        (
            PLAIN.replace("\n", ",\n").replace("4,tea,", "4,tea,9"),
            "line 3 has a cell to the right of the last column, 'label'",
        ),
        ('text,label\n"Great,a\nfine,b\n5" wide,a\nbad,b\n', "line 2: a quotation mark is left open"),
        (PLAIN.replace("0.125", "-inf"), "line 4, column 'b': '-inf'"),
        (PLAIN.replace("0.125", "1e99"), "too large"),
        (with_column("share", "5%", "6%", "7%", "8%"), "line 2, column 'share': '5%'"),
        (with_column("mass", "5 kg", "6 kg", "7 kg", "8 kg"), "line 2, column 'mass': '5 kg'"),
        (with_column("sum", "5", "6-", "7", "8-"), "line 3, column 'sum': '6-'"),
        (GERMAN.replace("0,125", "0.125"), "not a number with a decimal comma"),
        (PLAIN.replace("0.125", "0,125"), "line 4 has 4 cells, but line 1 has 3"),
        (PLAIN.replace("8,tea", "8,Tea"), "differ only in case"),
        (PLAIN.replace("4,tea", '4,"tea'), "quotation mark"),
        (PLAIN.replace("b,label", "class,label"), "'class' and 'label' could each be the label"),
        (with_column("split", "train", "train", "test", "holdout"), "line 5: the split 'holdout'"),
        (with_column("level", 0.5, 1, 2, 3), "line 2: the level '0.5'"),
        (with_column("task", 0, 0, 0, 1), "in task '1'"),
        (PLAIN.replace("a,b,label", "x,y,species"), "'y' and 'species' could each be the label"),
        ("a,b,label\n", "no rows"),
        (with_column("text", "", "", "", ""), "'text' is empty"),
        pytest.param(
            "a,b,label\n" + "".join(f"{'-' if n % 3 else n / 8},{n}.5,{n % 2}\n" for n in range(90)),
            "line 3, column 'a': '-'",
            id="mostly dashes",
        ),
        pytest.param("1," * 100_001, "line 1 has more than the limit of 100,000 cells", id="wide"),
        (PLAIN.replace("é", "e").encode("utf-16-le"), "--set encoding=utf-16-le"),
        (HTML, "HTML page"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_bad_tables_are_refused(tmp_path, content, expected):
    message = refusal(write(tmp_path / "data.csv", content))
    assert "data.csv" in message and expected in message


def test_task_split_and_level_columns(tmp_path):
    rows = [
        f"{task},{split},{level},{level / 2},{level % 2}\n"
        for task in ("night", "day")
        for split, level in (("Train", 3), ("train", 2), ("TEST", 1))
    ]
    dataset = read(write(tmp_path / "data.csv", "Task,split,level,a,label\n" + "".join(rows)))
    assert dataset.task_names == ("night", "day") and dataset.task.tolist() == [0, 0, 0, 1, 1, 1]
    assert dataset.part.tolist() == [TRAIN, TRAIN, TEST] * 2 and dataset.level.tolist() == [2, 1, 0] * 2
    assert dataset.x.tolist() == [[1.5], [1], [0.5]] * 2


def test_the_automatic_split_covers_each_class_in_each_task(tmp_path):
    rows = [f"{task},0.5,{label}\n" for task in (10, 9, 8) for label in "ab" for _ in range(3)]
    dataset = read(write(tmp_path / "data.csv", "task,a,label\n" + "".join(rows)))
    assert dataset.task_names == ("8", "9", "10")
    assert (dataset.part.reshape(6, 3) == TEST).sum(axis=1).tolist() == [1] * 6


def test_a_folder_with_a_table_for_each_part(tmp_path):
    write(tmp_path / "tea_train.csv", GERMAN)
    write(tmp_path / "tea_test.csv", "label;b;a\ntea;2;1,250\n")
    dataset = read(tmp_path)
    assert dataset.x.tolist() == [*VALUES, [1.25, 2]] and dataset.part.tolist() == [TRAIN] * 4 + [TEST]
    write(tmp_path / "coffee_train.csv", GERMAN)
    assert "several data files" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("header", "row"),
    [("path,label\n", "images\\{}.PNG,{}\n"), ("id;file;animal\n", "7;{}.PNG;{}\n"), ("", "images/{}.PNG\t{}\n")],
)
def test_path_tables_follow_their_images(tmp_path, header, row):
    for index in range(4):
        write_image(tmp_path / f"images/{index}.PNG", index)
    table = write(tmp_path / "list.csv", header + "".join(row.format(3 - index, "pq"[index % 2]) for index in range(4)))
    for source in (table, tmp_path):
        dataset = read(source, image_size=2)
        assert np.array_equal(dataset.x[:, 0, 1], [[3, 3], [2, 2], [1, 1], [0, 0]]) and labels(dataset) == [*"pqpq"]
    write_image(tmp_path / "images/3.PNG", 200)
    assert read(table, image_size=2).x[0].max() == 200
    assert "--set decimal=comma does not apply" in refusal(table, decimal="comma")
    (tmp_path / "images/0.PNG").unlink()
    assert "0.PNG" in refusal(table, image_size=2)
