import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaybench.data.dataset import TEST, TRAIN, VALIDATION, ReadOptions
from replaybench.errors import ReplayBenchError
from replaybench.loading import load
from replaybench.pretrained import corpora, documents, records
from replaybench.pretrained.hub import resolve
from replaybench.pretrained.loading import tokenizer_of

LINES = "".join(f"line {number:03}\n" for number in range(200))
RECORDS = [{"id": number, "q": f"question {number}?", "a": f"é {number}"} for number in range(40)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(gpt, source, max_tokens=9, **options):
    return load(source, ReadOptions(target="next-token", **options), model=f"hf:{gpt}", max_tokens=max_tokens)


def text_of(gpt, dataset, task, part):
    return tokenizer_of(resolve(str(gpt))).decode(dataset.x[(dataset.task == task) & (dataset.part == part)].ravel())


def test_each_file_is_a_task_of_full_sequences(gpt, tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "_PIECE", 100)
    paths = [write(tmp_path / "plays/input.txt", LINES), write(tmp_path / "sums.jsonl", RECORDS)]
    dataset = read(gpt, f"{paths[0]}, {paths[1]}", text_column=("q", "a"))
    assert (dataset.kind, dataset.target, dataset.targets, dataset.x.dtype) == ("tokens", "next-token", None, np.int32)
    assert dataset.class_names == dataset.task_names == ("plays", "sums") and (dataset.y == dataset.task).all()
    assert dataset.x.shape[1] == 9 and dataset.x.min() >= 0
    blocks = [text_of(gpt, dataset, 0, part) for part in (TRAIN, VALIDATION, TEST)]
    assert "".join(blocks) == LINES and [block.count("\n") for block in blocks] == [161, 20, 19]
    held_out = text_of(gpt, dataset, 1, TEST).split("<|endoftext|>")[:-1]
    assert len(held_out) >= 3 and set(held_out) <= {f"{record['q']}\n{record['a']}" for record in RECORDS}
    assert read(gpt, paths, text_column=("q", "a")).checksum == dataset.checksum
    write(paths[0], LINES.upper())
    assert read(gpt, paths, text_column=("q", "a")).checksum != dataset.checksum


def test_a_run_reads_chats_as_plain_text_with_their_answers(gpt, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"instruction": record["q"], "output": record["a"]} for record in RECORDS])
    joined = write(tmp_path / "b.jsonl", RECORDS)
    assert np.array_equal(read(gpt, path).x, read(gpt, joined, text_column=("q", "a")).x)


texts = st.text("ab \n\u2028é", min_size=1, max_size=30).filter(str.strip)


@given(st.lists(st.lists(texts, min_size=3, max_size=30).filter(lambda own: len(set(own)) > 2), min_size=1, max_size=3))
def test_no_document_is_lost_or_in_two_parts(tmp_path_factory, tasks):
    folder = tmp_path_factory.getbasetemp() / "property"
    paths = [write(folder / f"{index}.jsonl", [{"text": text} for text in own]) for index, own in enumerate(tasks)]
    split, _ = corpora.split_corpora(paths, ())
    for own, parts in zip(tasks, split, strict=True):
        assert sorted(own) == sorted(text for part in parts.values() for text in part)
    everywhere = [{text for parts in split for text in parts[part]} for part in (TRAIN, VALIDATION, TEST)]
    assert sum(map(len, everywhere)) == len(set.union(*everywhere))
    assert all(split[0].values())
    write(paths[0], [{"text": text} for text in reversed(tasks[0])])
    (alone,), _ = corpora.split_corpora(paths[:1], ())
    assert alone[TEST] == split[0][TEST][::-1]


def test_a_tenth_is_held_out_for_each_part(tmp_path):
    path = write(tmp_path / "a.jsonl", [f"document {number:04}" for number in range(1000)])
    (parts,), _ = corpora.split_corpora([path], ())
    assert [len(parts[part]) for part in (TRAIN, VALIDATION, TEST)] == [800, 100, 100]


def test_a_folders_files_are_documents_or_name_their_parts(tmp_path):
    for name in ("a.py", "test_a.py", "deep/b.txt", "README.md", ".hidden"):
        write(tmp_path / "code" / name, f"text of {name}")
    write(tmp_path / "code/logo.png", b"\x89PNG\0")
    write(tmp_path / "named/train.jsonl", RECORDS[:30])
    write(tmp_path / "named/test.jsonl", RECORDS[29:])
    (code, named), notes = corpora.split_corpora([tmp_path / "code", tmp_path / "named"], ("q",))
    assert sorted(text for (text,) in code.values()) == ["text of a.py", "text of deep/b.txt", "text of test_a.py"]
    assert "left out README.md, logo.png" in notes[0]
    assert set(named[TEST]) == {record["q"] for record in RECORDS[29:]}
    assert named[VALIDATION] and len(named[TRAIN]) + len(named[VALIDATION]) == 29


def test_tasks_get_names_that_differ(gpt, tmp_path):
    paths = [write(tmp_path / name, LINES + name) for name in ("x/a.txt", "y/a.txt", "with,comma.txt")]
    assert read(gpt, paths[:2]).task_names == ("x/a.txt", "y/a.txt")
    assert read(gpt, str(paths[2])).task_names == ("with,comma",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jsonl", '\ufeff{"body": "one\\ntwo"}\r\n\r\n{"body": "é?"}\r\n{"body": null}'),
        ("list.json", json.dumps([{"n": 1, "body": "one\ntwo"}, {"n": 2, "body": "é?"}], indent=2)),
        ("packed.jsonl.gz", gzip.compress(b'{"url": "x", "text": "one\\ntwo"}\n{"text": "\\u00e9\\ud83d"}', mtime=0)),
        ("strings.NDJSON", '"one\\ntwo"\n"é?"\n'),
    ],
)
def test_records_as_people_save_them(tmp_path, name, content):
    path = write(tmp_path / name, content)
    assert documents.read_documents(path, ()).by_file == {path: ["one\ntwo", "é?"]}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", RECORDS, {}, "as in --set text_column=q,a"),
        ("a.jsonl", [{"id": "a", "turns": [{"value": "b"}]}], {}, "if the text is in 'turns'"),
        ("a.jsonl", RECORDS, {"text_column": ("q", "answer")}, "names 'answer', which is a field of no"),
        ("a.jsonl", [{"id": "a", "messages": ["hi"]}], {}, "line 1 should hold text, or messages"),
        ("a.jsonl", [{"text": ["hi"]}], {}, "line 1 has no text in 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', {}, "line 2 is not JSON"),
        ("a.jsonl", "[" * 100_000, {}, "nested too deeply"),
        ("a.txt", "a\ncafé".encode("cp1252"), {}, "is not UTF-8 text near .*--set encoding=cp1252"),
        ("a.txt", LINES.encode("utf-16-le"), {}, "--set encoding=utf-16-le"),
        ("a.txt", " \n", {}, "holds no text"),
        ("a.txt", LINES[:50], {}, "validation part has . tokens, too few for a sequence of 9"),
        ("a.txt", LINES * 1000, {}, "over the limit"),
        ("a.txt", LINES, {"label_column": "y"}, "does not apply"),
        ("a.txt", LINES, {"max_tokens": 1}, "2 or more"),
        ("a.txt", LINES, {"max_tokens": 65}, "more than the 64"),
        ("a.csv", "text\nhello", {}, "save this table as .jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_corpora_get_one_line(gpt, tmp_path, monkeypatch, name, content, options, message):
    monkeypatch.setattr(records, "MAX_TABLE_BYTES", 1_000_000)
    with pytest.raises(ReplayBenchError, match=message):
        read(gpt, write(tmp_path / name, content), **options)


def test_a_corpus_is_decoded_by_its_mark_or_by_the_setting(gpt, tmp_path):
    text = "café\n" + LINES
    plain = read(gpt, write(tmp_path / "1/a.txt", text)).x
    assert np.array_equal(read(gpt, write(tmp_path / "2/a.txt", text.encode("utf-16"))).x, plain)
    assert np.array_equal(read(gpt, write(tmp_path / "3/a.txt", text.encode("cp1252")), encoding="cp1252").x, plain)


def test_bad_sources_get_one_line(gpt, tmp_path):
    path = write(tmp_path / "a.txt", LINES)
    for source, message in [(f"{path},b.txt", "no such file"), ([path, path], "twice"), (np.eye(2), "reads files")]:
        with pytest.raises(ReplayBenchError, match=message):
            read(gpt, source)
    with pytest.raises(ReplayBenchError, match="needs a language model"):
        load(path, ReadOptions(target="next-token"), model="mlp")
