"""Rows of one entity, and copies of a sample, stay on one side of every split."""

import numpy as np
import pytest
from data.builders import noise, notes, read, refusal, write, write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from replaybench.data.dataset import TEST, TRAIN
from replaybench.data.parts import held_out
from replaybench.data.scenarios import make_tasks
from replaybench.spec import Spec

ROWS = np.arange(400)
PATIENT, LABEL = ROWS % 40, ROWS % 2
X = np.random.default_rng(0).normal(size=(400, 3)).round(4)
FIRST_NAMES = ["anna", "george", "jackson", "lena", "lucas", "maria", "nicolas", "theo"]
FULL_NAMES = [f"{first} {last}" for first in FIRST_NAMES for last in ("Kim", "Rossi", "Sato", "Smith", "Weber")]


def table(tmp_path, x=X, **columns):
    columns = {f"f{place}": column for place, column in enumerate(x.T)} | {"label": LABEL} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    return write(tmp_path / "data.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))


def is_whole(groups, sides):
    return len(set(zip(groups.tolist(), sides.tolist(), strict=True))) == len(set(groups.tolist()))


@pytest.mark.parametrize(
    "name",
    [
        *("patient_id", "PatientID", "patientid", "Subject", "lesion_id", "user no", "patient_idx", "lesion_idx"),
        *("subject_index", "patient_ref", "patient_hash", "patient_identifier", "name"),
    ],
)
@pytest.mark.parametrize("form", ["{}", "P{}"])
def test_an_entity_stays_in_one_part(tmp_path, name, form):
    dataset = read(table(tmp_path, **{name: map(form.format, PATIENT)}))
    assert dataset.groups.tolist() == PATIENT.tolist() and is_whole(PATIENT, dataset.part)
    assert np.bincount(dataset.y[dataset.part == TEST]).tolist() == [40, 40] and dataset.x.shape == (400, 3)


@pytest.mark.parametrize(
    ("name", "people"),
    [("speaker", FIRST_NAMES), ("patient", "ABCDEFGH"), ("subject", "ABCDEFGH"), ("Name", FULL_NAMES)],
)
def test_people_without_numbers_are_entities(tmp_path, name, people):
    who = ROWS % len(people)
    records = [{"x": X[row], "label": LABEL[row], name: people[who[row]]} for row in ROWS]
    for dataset in (read(records), read(table(tmp_path, **{name: [people[each] for each in who]}))):
        assert dataset.groups.tolist() == who.tolist() and dataset.x.shape == (400, 3)


def test_numbered_animals_are_entities_and_species_are_not(tmp_path):
    assert read(table(tmp_path, animal=PATIENT)).groups.tolist() == PATIENT.tolist()
    assert read(table(tmp_path, animal=np.array(["cat", "dog", "fox"])[ROWS % 3])).x.shape == (400, 6)


def test_an_entity_that_is_named_as_a_feature_still_stays_whole(tmp_path):
    dataset = read(table(tmp_path, patient_id=PATIENT), feature_columns=("patient_id",))
    assert dataset.groups.tolist() == dataset.x[:, 3].tolist() == PATIENT.tolist()


def test_a_few_subjects_may_be_people_or_topics(tmp_path):
    subjects = np.array(FIRST_NAMES)[ROWS % 8]
    path = table(tmp_path, subject=subjects)
    assert "group_column='subject'" in refusal(path) and "feature_columns='subject'" in refusal(path)
    assert is_whole(subjects, read(path, group_column="subject").part)
    assert read(path, feature_columns=("subject",)).groups is None
    assert read(table(tmp_path, subject=subjects, student_id=PATIENT)).x.shape == (400, 11)


@pytest.mark.parametrize(
    ("name", "values", "width"),
    [
        ("region_id", ROWS // 100, 3),
        ("idx", ROWS % 100, 3),
        ("frame_idx", ROWS % 100, 3),
        ("surname", np.array(FULL_NAMES)[PATIENT], 3),
        ("name", [f"Ann {row % 390}th" for row in ROWS], 3),
        ("Customers", PATIENT, 4),
        ("patient", np.where(ROWS % 3, "yes", "no"), 5),
    ],
)
def test_recurring_values_that_join_no_rows(tmp_path, name, values, width):
    dataset = read(table(tmp_path, **{name: values}))
    assert dataset.groups is None and dataset.x.shape == (400, width)


@pytest.mark.parametrize("scenario", ["class", "instance"])
def test_validation_and_instance_tasks_keep_entities_whole(tmp_path, scenario):
    dataset = read(table(tmp_path, patient_id=PATIENT))
    tasks = make_tasks(dataset, Spec(scenario=scenario, tasks=2, validation=0.25))
    pieces = [rows for task in tasks for rows in (task.train, task.validation, task.test)]
    assert list(map(len, pieces)) == [120, 40, 40] * 2
    assert sum(len(set(PATIENT[rows])) for rows in pieces) == 40


def test_entities_in_python_records_and_npz_files(tmp_path):
    records = [{"x": x, "label": y, "speaker_id": f"s{who}"} for x, y, who in zip(X, LABEL, PATIENT, strict=True)]
    np.savez(tmp_path / "data.npz", x=X, y=LABEL, groups=PATIENT)
    for source in (records, tmp_path / "data.npz"):
        assert read(source).groups.tolist() == PATIENT.tolist()
    records = [{"x": x, "label": y, "farm": who} for x, y, who in zip(X, LABEL, PATIENT, strict=True)]
    assert read(records).groups is None and is_whole(PATIENT, read(records, group_column="farm").part)
    assert "has no column 'farm'" in refusal((X, LABEL), group_column="farm")


def test_fields_and_arrays_that_only_sound_like_entities(tmp_path):
    records = [
        {
            "x": X[row],
            "label": LABEL[row],
            "subject": ("art", "law", "maths")[row % 3],
            "id": f"r{row}" if row % 3 else None,
        }
        for row in ROWS
    ]
    names = np.array(list(map(str, ROWS)), object)
    np.savez(tmp_path / "a.npz", x=X, y=LABEL, subjects=np.arange(30), image_id=names)
    np.savez(tmp_path / "b.npz", x_train=X[:300], y_train=LABEL[:300], x_test=X[300:], y_test=LABEL[300:], users=[1])
    for source in (records, tmp_path / "a.npz", tmp_path / "b.npz", table(tmp_path, group_code=ROWS % 3)):
        assert read(source).groups is None


def test_the_widest_of_nested_entities_counts_and_a_dropped_one_too(tmp_path):
    path = table(tmp_path, session_id=ROWS % 80, patient_id=PATIENT, hospital_id=ROWS % 4, id=ROWS)
    assert read(path).groups.tolist() == read(path, drop_columns=("patient_id",)).groups.tolist() == PATIENT.tolist()


@pytest.mark.parametrize("columns", [{"shop_id": ROWS % 8}, {"shop_id": ROWS % 25, "item_id": ROWS % 31}])
def test_doubt_is_settled_by_group_column(tmp_path, columns):
    path = table(tmp_path, **columns)
    assert "--set group_column='shop_id'" in refusal(path)
    assert is_whole(columns["shop_id"], read(path, group_column="shop_id").part)
    assert read(path, group_column="copies").groups is None


def test_what_is_no_entity(tmp_path):
    split = np.where(ROWS < 200, "train", "test")
    assert read(table(tmp_path, id=ROWS % 200, split=split)).groups is None
    assert read(table(tmp_path, kind_id=LABEL + 7, group=np.where(ROWS % 3, "control", "drug"))).groups is None
    assert read(table(tmp_path, patient_id=np.where(ROWS % 3, "", ROWS))).groups is None


def test_a_class_of_one_entity_or_of_one_copied_sample_is_refused(tmp_path):
    assert "exact copies stay in one part" in refusal((["cat", "dog"] * 2, LABEL[:4]))
    path = table(tmp_path, patient_id=np.where(LABEL, 99, PATIENT))
    assert "no test samples in class '1'" in refusal(path) and read(path, group_column="none").groups is None


def test_copies_stay_in_one_part_whatever_the_source(tmp_path):
    images = noise(40, 4, 4)[PATIENT[:80]]
    for row, image in enumerate(images):
        write_image(tmp_path / "images" / str(row % 2) / f"{row:02}.png", Image.fromarray(image))
    gapped = np.where(X > 1, np.nan, X)[PATIENT]
    texts = [f"text {number}" for number in PATIENT]
    for source in (
        table(tmp_path, gapped),
        tmp_path / "images",
        (images, LABEL[:80]),
        (X[PATIENT], LABEL),
        (texts, LABEL),
    ):
        dataset = read(source)
        samples = np.unique(np.nan_to_num(dataset.x), axis=0, return_inverse=True)[1].ravel()
        assert dataset.groups.max() == 39 and is_whole(samples, dataset.part) and (dataset.part == TEST).mean() == 0.2


def test_copied_rows_of_flags_are_copies():
    x = np.random.default_rng(0).integers(2, size=(40, 30))[PATIENT]
    assert read((x, LABEL)).groups.tolist() == PATIENT.tolist()


def test_twins_among_a_few_categories_are_separate_observations(tmp_path):
    colour, size = np.random.default_rng(0).integers(3, size=(2, 400))
    path = table(tmp_path, X[:, :0], colour=np.array(["red", "tan", "sky"])[colour], size=size, label=colour * size)
    for dataset in (read(path), read((np.eye(8)[ROWS % 8], ROWS % 4)), read((["yes", "no"] * 10, LABEL[:20]))):
        assert dataset.groups is None and set(dataset.y[dataset.part == TEST]) == set(dataset.y)


@pytest.mark.parametrize("variables", [5, 6, 7, 8])
@pytest.mark.parametrize("coding", [np.arange(4), np.eye(4), np.eye(4)[:, 1:], 2.3 * np.eye(4) - 0.6])
def test_chance_twins_are_no_copies_however_categories_are_coded(variables, coding):
    rng = np.random.default_rng(0)
    x, y = coding[rng.integers(4, size=(2000, variables))].reshape(2000, -1), rng.integers(4, size=2000)
    assert read({"train": (x[:1600], y[:1600]), "test": (x[1600:], y[1600:])}).groups is None


def test_copied_rows_of_one_hot_categories_are_copies():
    x = np.eye(4)[np.random.default_rng(0).integers(4, size=(200, 8))].reshape(200, -1)
    assert is_whole(ROWS % 200, read((x[ROWS % 200], LABEL)).part)


def test_a_copy_joins_two_entities_but_a_commonplace_does_not_join_all():
    texts = [f"text {row}" for row in ROWS]

    def groups():
        return read([{"text": texts[row], "label": LABEL[row], "user_id": PATIENT[row]} for row in ROWS]).groups

    texts[2] = texts[0]
    assert groups()[2] == groups()[0] and groups().max() == 38
    texts[40:80] = ["thanks"] * 40
    assert groups().max() >= 38


@pytest.mark.parametrize(("held", "tolerated"), [(30, 2), (300, 3)])
def test_given_parts_may_share_a_few_samples(held, tolerated):
    def parts(copies):
        rows = np.r_[:copies, 100 : 100 + held - copies]
        return {"train": (X[:100], LABEL[:100]), "test": (X[rows], LABEL[rows])}

    dataset = read(parts(tolerated))
    assert dataset.part.tolist() == [TRAIN] * 100 + [TEST] * held
    assert f"{tolerated} held-out samples have a copy" in notes(dataset) and "together" not in notes(dataset)
    assert "group_column=none" in refusal(parts(tolerated + 1))
    assert read(parts(held), group_column="none").groups is None


def test_named_data_sets_are_never_grouped():
    assert read("mnist-5k").checksum.startswith("678dec82e6") and read("mnist-5k", image_size=1).groups is None
    assert "does not apply to mnist-5k" in refusal("mnist-5k", group_column="copies")


@given(st.lists(st.integers(1, 9), min_size=8, max_size=60), st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_holding_out_keeps_groups_whole_and_comes_near_the_share(sizes, classes, is_mixed, seed):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    strata = rng.integers(classes, size=len(groups)) if is_mixed else groups % classes
    held = held_out(strata, groups, 0.2, rng.random(len(groups)))
    assert is_whole(groups, held) and set(strata[~held]) == set(strata)
    if not is_mixed:
        counts = np.bincount(strata[held], minlength=classes)
        assert counts.all() and (np.abs(counts - 0.2 * np.bincount(strata)) <= max(sizes)).all()
