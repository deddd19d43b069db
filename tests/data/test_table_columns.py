"""Headers, gaps, categories, identifiers and one-hot classes, in tables laid out as well-known public ones are."""

import numpy as np
import pytest
from data.builders import labels, notes, read, refusal, write, write_image
from internals import learner_for

from replaybench.data.dataset import TEST

GAPS = "a,b,label,split\n1,10,p,train\n{0},20,q,train\n4,{0},p,train\n2,50,q,train\n900,{0},p,test\n800,70,q,test\n"


def lines(template, count=40):
    return "".join(template(row) + "\n" for row in range(count))


@pytest.mark.parametrize("gap", ["", "NA", "?", "NaN", "null"])
def test_gaps_are_kept_or_dropped(tmp_path, gap):
    path = write(tmp_path / "data.csv", GAPS.format(gap) + f"5,5,{gap},train\n")
    dataset = read(path)
    assert np.nan_to_num(dataset.x, nan=-1).tolist() == [[1, 10], [-1, 20], [4, -1], [2, 50], [900, -1], [800, 70]]
    assert dataset.class_names == ("p", "q") and "3 missing cells of 'a', 'b'" in notes(dataset)
    assert "no label are left out: 1, the first at data.csv: line 8" in notes(dataset)
    assert read(path, missing="drop").x.tolist() == [[1, 10], [2, 50], [800, 70]]


@pytest.mark.parametrize(("order", "median"), [("p,q", 2.5), ("q,p", 20)])
def test_a_gap_is_filled_from_the_first_task_of_the_run(tmp_path, order, median):
    path = write(tmp_path / "data.csv", GAPS.format("").replace("2,50", "20,50"))
    inputs = learner_for(data=path, class_order=order, standardize=False).network.inputs
    assert inputs.x(np.array([1]))[0, 0] == median
    assert learner_for(data=path, class_order=order).network.inputs.x(np.arange(6)).isfinite().all()


def passenger(row, survived=True):
    ticket = f"A/5 {2117 + row}" if row % 4 == 0 else 3477 + 3 * row
    return (
        f'{row + 1},{f"{row % 2}," * survived}{1 + row % 3},"Doe, Mr. ""{row}""",{("male", "female")[row % 3 == 1]},'
        f"{20 + row % 9 if row % 5 else ''},{ticket},{7.25 + row},{'' if row % 7 else f'C{row}'},"
        + "SCQ"[row % 3]
        * (row != 9)
    )


def test_titanic(tmp_path):
    header = "PassengerId,Survived,Pclass,Name,Sex,Age,Ticket,Fare,Cabin,Embarked\n"
    write(tmp_path / "train.csv", header + lines(passenger))
    write(tmp_path / "test.csv", header.replace("Survived,", "") + lines(lambda row: passenger(row, False)))
    dataset = read(tmp_path, label_column="survived")
    assert (dataset.part == TEST).sum() == 8 and "test.csv has no labels" in notes(dataset)
    assert dataset.x[1].tolist() == [2, 1, 0, 21, 8.25, 0, 1, 0, 0]  # Second class, female, 21, from C.
    assert dict(dataset.columns) == {
        "PassengerId": "left out: an identifier",
        "Survived": "label",
        **dict.fromkeys(("Pclass", "Age", "Fare"), "feature"),
        **dict.fromkeys(("Sex", "Embarked"), "feature, one-hot"),
        **dict.fromkeys(("Name", "Ticket", "Cabin"), "left out: text"),
    }
    dataset = read(tmp_path, label_column="survived", categories="drop", drop_columns=("Fare",))
    assert dataset.x[1].tolist() == [2, 21]
    assert "no column 'Fair'" in refusal(tmp_path, label_column="survived", drop_columns=("Fair",))


def test_a_category_that_training_lacks_is_all_zeros(tmp_path):
    rows = "yes,p,train\nno,q,train\nyes,q,train\nmaybe,p,test\nno,q,test\n"
    dataset = read(write(tmp_path / "data.csv", "member,label,split\n" + rows))
    assert dataset.x.tolist() == [[0, 1], [1, 0], [0, 1], [0, 0], [1, 0]]


def test_adult(tmp_path):
    def person(row):
        work, school = ("?", "Private", "State-gov")[row % 3], ("11th", "Bachelors", "7th-8th", "HS-grad")[row % 4]
        return f"{30 + row % 7}, {work}, {school}, Never-married, White, {row % 5}, Cuba, {('<=50K', '>50K')[row % 2]}"

    write(tmp_path / "adult.data", lines(person))
    write(tmp_path / "adult.test", "|1x3 Cross validator\n" + lines(lambda row: person(row + 1) + ".", 10))
    dataset = read(tmp_path, label_column="last", group_column="none")
    assert dataset.x[[0, 40]].tolist() == [[30, 1, 0, 0, 1, 0, 0, 0, 0], [31, 0, 1, 0, 0, 0, 1, 0, 1]]
    assert dataset.class_names == ("<=50K", ">50K") and np.bincount(dataset.part).tolist() == [40, 0, 10]


@pytest.mark.parametrize(
    ("first", "row", "width"),
    [
        (
            "A11 6 A34 A43 1169 A65 1",
            lambda n: f"A1{n % 3} {n % 9} A3{n % 5} A4{n % 4} {n % 7} A6{n % 6} {1 + n % 2}",
            20,
        ),
        ("1000025,5,?,1,2", lambda n: f"{1000026 + n + n // 9},{n % 9},{n % 4},{n % 3},{2 + n % 2 * 2}", 3),
        (",,3,,p", lambda n: f"{n % 7},{n % 3},{n % 4},{n % 5},{'pq'[n % 2]}", 4),
        ("x,s,n,1.5,p", lambda n: f"{'xb'[n % 2]},{'sy'[n % 3 == 2]},n,{n}.5,{'pe'[n % 5 == 0]}", 5),
        ("high,more,1.5,p", lambda n: f"{('high', 'low')[n % 2]},{(2, 'more')[n % 2]},{n}.5,{'pq'[n % 3 == 0]}", 5),
        ('18.0   8   307.5\t"ford torino"', lambda n: f'{n}.5   4   97.0\t"{("ford torino", "vw")[n % 2]}"', 3),
    ],
    ids=["german credit", "wisconsin", "gaps in line 1", "a code called y", "a word among numbers", "spaces and tabs"],
)
def test_every_row_of_a_headerless_table_is_a_sample(tmp_path, first, row, width):
    assert read(write(tmp_path / "a.data", f"{first}\n{lines(row)}"), label_column="last").x.shape == (41, width)


def test_news_without_a_header_keep_their_first_line(tmp_path):
    rows = lines(lambda row: f'"{row % 4 + 1}","Title {row}","A report on event {row}, in a full sentence."')
    dataset = read(write(tmp_path / "a.csv", rows), label_column="first", text_column=("column 2", "column 3"))
    assert len(dataset.y) == 40 and dataset.x[0] == b"Title 0\nA report on event 0, in a full sentence."
    rows = "Where has my card gone?,rare\n" * 2 + lines(lambda row: f"What is item {row} for?,{'pq'[row % 2]}")
    path = write(tmp_path / "b.csv", rows.replace("card", "cash", 1))
    assert len(read(path, label_column="last").y) == 42


def test_a_doubtful_header_is_refused_and_can_be_settled(tmp_path):
    path = write(tmp_path / "data.csv", "Smith,England\nRossi,Italy\nSato,Japan\nKim,Korea\n")
    assert "line 1 names the columns or is a sample; say which with --set header=" in refusal(path, label_column="last")
    path = write(tmp_path / "years.csv", "2019,2020,kind\n" + lines(lambda row: f"{row}.5,1,{'pq'[row % 2]}"))
    assert len(read(path, label_column="last", header=True).y) == 40


def test_identifiers_are_left_out_unless_named_and_a_gas_is_none(tmp_path):
    rows = lines(lambda row: f"{500 + 3 * row},{7 * row},{row % 3}.5,{row * 7 % 30},{row // 20}")
    path = write(tmp_path / "data.csv", "customerid,Serial No.,NO,amount_paid,label\n" + rows)
    dataset = read(path)
    assert dataset.x[1].tolist() == [1.5, 7] and "--set feature_columns=NAME" in notes(dataset)
    assert [name for name, role in dataset.columns if "identifier" in role] == ["customerid", "Serial No."]
    assert read(path, feature_columns=("serial no.",)).x[1].tolist() == [7, 1.5, 7]


RNG = np.random.default_rng(0)
ISSUED = 1000 + np.cumsum(RNG.integers(1, 6, 400))


@pytest.mark.parametrize(
    ("values", "is_used"),
    [
        (ISSUED, False),
        (RNG.permutation(ISSUED), False),
        ([f"M-{row % 40:03}" for row in range(400)], False),
        ([f"2024-01-{1 + row // 20:02}" for row in range(400)], False),
        (RNG.lognormal(10.5, 0.7, 400).astype(int), True),
        (RNG.integers(1000, 4000, 400), True),
        ([f"town {'abcdefgh'[row % 8]}{'abcdefg'[row % 7]}" for row in range(400)], True),
    ],
    ids=["sorted", "shuffled", "codes", "days", "incomes", "prices", "towns"],
)
def test_a_column_without_a_telling_name_is_judged_by_its_values(tmp_path, values, is_used):
    rows = lines(lambda row: f"{values[row]},{row}.5,{row // 200}", 400)
    assert (read(write(tmp_path / "data.csv", "ref,a,label\n" + rows)).x.shape[1] > 1) == is_used


@pytest.mark.parametrize(
    "values",
    [RNG.integers(1_200_000, 9_000_000, 400), np.sort(RNG.lognormal(11, 0.6, 400).astype(int))],
    ids=["of one length", "sorted"],
)
def test_numbers_that_may_identify_or_measure_go_by_their_name_or_are_refused(tmp_path, values):
    def table(name):
        rows = lines(lambda row: f"{values[row]},{row}.5,{row // 200}", 400)
        return write(tmp_path / f"{name}.csv", f"{name},a,label\n{rows}")

    for name in ("SalePrice", "income"):
        assert read(table(name)).x[:, 0].tolist() == values.tolist()
    path = table("ref")
    assert "--set drop_columns='ref', or use them with --set feature_columns='ref'" in refusal(path)
    assert read(path, feature_columns=("ref",)).x[:, 0].tolist() == values.tolist()
    assert read(path, drop_columns=("ref",)).x.shape == read(table("timestamp")).x.shape == (400, 1)


def test_the_label_under_another_name_is_no_feature(tmp_path):
    rows = lines(lambda row: f"{row}.5,{('setosa', 'virginica')[row % 2]},{row % 2}")
    assert read(write(tmp_path / "a.csv", "a,label_text,label\n" + rows)).x.shape == (40, 1)
    assert read(write(tmp_path / "b.csv", "a,kind,kind_code\n" + rows), label_column="kind").x.shape == (40, 1)
    path = write(tmp_path / "c.csv", "a,species,target\n" + rows)
    assert "--set drop_columns='species', or use it with --set feature_columns='species'" in refusal(path)
    assert read(path, feature_columns=("species",)).x[1].tolist() == [1.5, 0, 1]


@pytest.mark.parametrize("text", ["Why was I charged {} times?", "我的卡为什么被扣了{}次费用"])
def test_a_text_is_the_sample_where_it_plainly_is_one(tmp_path, text):
    rows = lines(lambda row: f"{text.format(row)},{row % 9},{('web', 'app', 'web')[row % 3]},{row % 2}")
    for name in ("text", "Message"):
        dataset = read(write(tmp_path / f"{name}.csv", f"{name},length,channel,label\n" + rows))
        assert dataset.kind == "text" and dataset.x[3].decode() == text.format(3)
    path = write(tmp_path / "data.csv", "remark,length,channel,label\n" + rows)
    message = refusal(path)
    assert "--set text_column=NAME" in message and "--set drop_columns='remark'" in message
    assert read(path, drop_columns=("remark",)).x[1].tolist() == [1, 1, 0]


def test_one_hot_columns_are_the_classes(tmp_path):
    def flags(row):
        return ",".join(str(int(row % 3 == tree)) for tree in range(3))

    trees = ["oak", "elm", "ash"] * 3
    dataset = read(write(tmp_path / "a.csv", "size,oak,elm,ash\n" + lines(lambda row: f"{row}.5,{flags(row)}", 9)))
    assert labels(dataset) == trees and dataset.x.shape == (9, 1)
    for row in range(9):
        write_image(tmp_path / f"{row}.png", row)
    path = write(tmp_path / "b.csv", "file,oak,elm,ash\n" + lines(lambda row: f"{row}.png,{flags(row)}", 9))
    assert labels(read(path)) == trees
    assert "target=multi-label" in refusal(write(path, path.read_text().replace("0.png,1,0", "0.png,1,1")))

    rows = lines(lambda row: f"{row}.5,{row % 2 + 5},{flags(row)}", 9)
    path = write(tmp_path / "c.csv", "size,grade,soil_a,soil_b,soil_c\n" + rows)
    assert "label_column='soil_a,soil_b,soil_c'" in refusal(path)
    assert read(path, label_column="soil_a,soil_b,soil_c").class_names == ("soil_a", "soil_b", "soil_c")
