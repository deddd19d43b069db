"""One reader of records serves the corpora and the files of requests."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaybench.errors import ReplayBenchError
from replaybench.pretrained.documents import read_documents
from replaybench.pretrained.request_files import read_requests

FORMS = [
    lambda ask, reply: {"messages": [said("user", ask), said("assistant", reply)]},
    lambda ask, reply: {"prompt": ask, "messages": [said("user", [{"type": "text", "text": ask}]), said("bot", reply)]},
    lambda ask, reply: {"id": 1, "conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": reply}]},
    lambda ask, reply: {"prompt": ask, "completion": reply},
    lambda ask, reply: {"prompt": [said("user", ask)], "completion": [said("assistant", reply)]},
    lambda ask, reply: {"instruction": ask, "input": "", "output": reply, "text": "laid out for another model"},
    lambda ask, reply: {"Instruction": ask, "context": None, "Response": reply},
]
LAYOUTS = [
    lambda records: "".join(json.dumps(record) + "\n" for record in records),
    lambda records: "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    lambda records: json.dumps(records, indent=2),
]
texts = st.text('ab{}[]",\\ \r\n\u2028é😀', min_size=1, max_size=12).filter(str.strip)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def read(tmp_path, *records):
    (path := tmp_path / "a.jsonl").write_text(LAYOUTS[0](records))
    found = read_documents(path, ())
    return found.by_file[path], found.notes


@given(
    st.lists(st.tuples(st.sampled_from(FORMS), texts, texts), min_size=1, max_size=8),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_form_in_every_layout_keeps_each_request_and_answer(tmp_path_factory, chats, layout, encoding):
    path = tmp_path_factory.getbasetemp() / "chats.jsonl"
    path.write_bytes(layout([form(ask, reply) for form, ask, reply in chats]).encode(encoding))
    assert [chat.turns for chat in read_documents(path, ()).by_file[path]] == [
        (("user", ask, False), ("assistant", reply, True)) for _, ask, reply in chats
    ]
    assert read_requests(path) == [[said("user", ask)] for ask in dict.fromkeys(ask for _, ask, _ in chats)]


@pytest.mark.parametrize(
    ("record", "text", "learned"),
    [
        ({"system": "s", "instruction": "a", "input": "b", "output": 1.50}, "s\na\n\nb\n1.5", ["1.5"]),
        ({"history": [["a", "b"]], "instruction": "c", "output": "d"}, "a\nb\nc\nd", ["d"]),
        ({"prompt": "def f(", "completion": "x):"}, "def f(x):", ["x):"]),
        ({"messages": [said("user", "a"), said("assistant", "b")] * 2}, "a\nb\na\nb", ["b", "b"]),
        ({"messages": [said("assistant", "a", weight=0), said("user", "b"), said("assistant", "c")]}, "a\nb\nc", ["c"]),
        ({"prompt": [said("assistant", "a"), said("user", "b")], "completion": "c"}, "a\nb\nc", ["c"]),
        ({"messages": [said("user", "a")], "output": "b"}, "a\nb", ["b"]),
    ],
)
def test_only_answers_are_learned(tmp_path, record, text, learned):
    (chat,), _ = read(tmp_path, record)
    assert str(chat) == text and [turn.content for turn in chat.turns if turn.is_learned] == learned


def test_text_may_lie_among_chats_and_empty_answers_are_counted(tmp_path):
    found, notes = read(tmp_path, FORMS[3]("a", "b"), {"text": "c"}, FORMS[3]("d", ""), FORMS[0]("e", None))
    assert list(map(str, found)) == ["ab", "c"] and notes == ["left out 2 documents whose text or answer is empty"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "a", "answer": "b"}, "line 2 is among chats, but its fields 'instruction', 'answer'"),
        ({"instruction": "a", "output": "b", "response": "c"}, "one answer in 'output' and another in 'response'"),
        ({"instruction": None, "output": "b"}, "an answer in 'output', but no request"),
        ({"instruction": "a", "output": {"b": 1}}, "should hold text, or messages .* in 'output'"),
        ({"messages": [said("user", "a"), said("agent", "b")]}, "whose role is 'agent'"),
        ({"messages": [said("user", "a"), {"role": "assistant", "text": "b"}]}, "from assistant without text"),
        ({"messages": [said("user", [{"type": "image"}]), said("assistant", "b")]}, "from user without text"),
        ({"messages": [said("user", "a"), said("assistant", None, tool_calls=[{}])]}, "an answer in 'tool_calls'"),
    ],
)
def test_an_answer_that_cannot_be_read_is_refused_and_not_dropped(tmp_path, record, message):
    with pytest.raises(ReplayBenchError, match=message):
        read(tmp_path, FORMS[0]("a", "b"), record)
