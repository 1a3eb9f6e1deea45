import functools
from pathlib import Path

import numpy as np
import pytest

from jaxcl import cli, pretrained, tuning
from jaxcl.errors import DataWarning, InputError
from jaxcl.tuning import job, kept, placement, reading, rows, training
from tests.pretrained.stand_ins import SAMPLES
from tests.tuning.common import GPT2, LLAMA, chat, facts, write_records

shapes = functools.cache(functools.partial(pretrained.load, weights=False))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(path, tokenizer=None, *, window=64, max_length=99):
    """Returns the text that each example teaches."""
    tokenizer = tokenizer or shapes(LLAMA).tokenizer
    examples = reading.read_examples(path, tokenizer, window=window, max_length=max_length)
    return [tokenizer.decode(x.tokens[1:][x.is_scored[:-1]]) for x in examples]


def test_only_completions_and_answers_are_trained_on():
    records = [*facts("red", 1), chat("Hi", "Hello", "Why?", "So."), {"text": "a b", "id": 3}]
    expected = [" red</s>", "Hello</s>So.</s>", " b</s>"]
    assert trained(write_records("data.jsonl", records)) == expected


SYSTEM, (ASKED, ANSWER) = {"role": "system", "content": "Be"}, chat("Hi", "Hello")["messages"]


@pytest.mark.parametrize(
    ("record", "same"),
    [
        ({"messages": None, "text": None, **facts("a", 1)[0]}, facts("a", 1)[0]),
        (chat([{"type": "text", "text": "H"}, {"text": "i"}], "Hello"), chat("Hi", "Hello")),
        ({"prompt": [ASKED], "completion": [ANSWER]}, chat("Hi", "Hello")),
        ({"system": "Be", **chat("Hi", "Hello")}, {"messages": [SYSTEM, ASKED, ANSWER]}),
        (chat("Hi", "a\ud83d"), chat("Hi", "a?")),
    ],
)
def test_records_as_other_tools_write_them_give_the_clean_result(record, same):
    def read(one):
        path, tokenizer = write_records("data.jsonl", [one]), shapes(LLAMA).tokenizer
        return reading.read_examples(path, tokenizer, window=64, max_length=99)

    np.testing.assert_equal(read(record), read(same))


def test_an_answer_of_weight_zero_or_within_a_prompt_is_not_trained_on():
    last = chat("Why?", "So.")["messages"]
    records = [
        {"messages": [ASKED, {**ANSWER, "weight": 0}, *last]},
        {"prompt": [ASKED, ANSWER, last[0]], "completion": last[1:]},
    ]
    assert trained(write_records("data.jsonl", records)) == ["So.</s>"] * 2


def test_joined_files_may_each_have_a_byte_order_mark():
    Path("data.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "a b"}\n' * 2)
    assert trained(Path("data.jsonl")) == [" b</s>"] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.txt", b'{"id": 1, "messages": []}', "ends in .jsonl"),
        ("data.json", b'[\n {"text": "a"}\n]', "line 1 .* starts an array"),
        ("data.jsonl", b"\n", "it is empty"),
        ("data.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "not UTF-8 text on line 2"),
        ("data.txt", "some text".encode("utf-16-le"), "as UTF-16 does"),
        ("data.parquet", b"PAR1", "Convert it to JSONL"),
    ],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        trained(Path(name))


@pytest.mark.parametrize("keep", [["--keep", "a.txt"], ["--keep=a.txt"]])
def test_a_second_file_after_keep_is_not_trained_on(keep, capsys):
    assert cli.main(["tune", str(LLAMA), "data.jsonl", *keep, "b.txt", "--output=tuned"]) != 0
    assert "repeat the flag: --keep=b.txt" in capsys.readouterr().err


def test_the_working_folder_is_not_replaced():
    with pytest.raises(InputError, match="Name a new folder within it"):
        tuning.tune(LLAMA, "../data.jsonl", output=".")


def test_a_template_that_rewrites_earlier_answers_gives_an_example_for_each():
    tokenizer = pretrained.load(LLAMA, weights=False).tokenizer
    tokenizer.template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role != 'user' %}!{% endif %}"
        "{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    path = write_records("data.jsonl", [chat("Hi", "Hello", "Why?", "So")])
    assert trained(path, tokenizer) == ["!Hello;", "!So;"]


def test_each_token_of_a_text_is_trained_on_once_whatever_its_line_breaks():
    Path("data.txt").write_bytes(b"\xef\xbb\xbf" + b"x = 1\r\n" * 30)
    assert "".join(trained(Path("data.txt"), window=7)) == ("x = 1\n" * 30)[1:-1] + "</s>"


def test_long_examples_are_cut_or_skipped_and_counted():
    records = [*facts("x" * 50, 2), {"prompt": "y" * 50, "completion": "z"}, *facts("a", 1)]
    with pytest.warns(
        DataWarning, match="3 examples .* over 20 tokens. 2 are cut .* 1 are skipped"
    ):
        texts = trained(write_records("data.jsonl", records), max_length=20)
    assert [text[:3] for text in texts] == [" xx", " xx", " a<"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, "none of"),
        ({"text": " "}, '"text" must be text'),
        ({"prompt": "a", "completion": 1}, '"completion" must be text'),
        ({"prompt": "a", "completion": None}, 'no "completion"'),
        ({"prompt": "a", "text": "b"}, 'no "completion"'),
        ({"system": "a", "prompt": "b", "completion": "c"}, '"system" needs "messages"'),
        ({**chat("Hi", "Hello"), "tools": [{"name": "f"}]}, '"tools" are not'),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, '"tool_calls" are not'),
        (chat([{"type": "image_url"}], "Hello"), '"text" must be text'),
        ({"prompt": "a"}, 'no "completion"'),
        (chat("Hi"), "no message of the assistant"),
        (chat("Hi", "a</s>b"), "control token"),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, "needs a role"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "No tools"),
    ],
)
def test_a_bad_line_is_named_before_any_work(record, message):
    write_records("data.jsonl", [*facts("a", 2), record])
    with pytest.raises(InputError, match=f"data.jsonl: on line 3, .*{message}"):
        tuning.tune(LLAMA, "data.jsonl", output="tuned")
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (GPT2, {}, "line 1, .*no chat template"),
        (SAMPLES / "bert_mean", {}, "not a language model"),
        (LLAMA, {"output": LLAMA}, "exists already"),
        (LLAMA, {"output": LLAMA / "inner"}, "outside the model's own folder"),
        (LLAMA, {"keep": ["absent.txt"]}, "absent.txt"),
        (LLAMA, {"keep": ["table.csv"]}, "is a table"),
        (LLAMA, {"keep_kl": [0.1]}, "a limit for each"),
        (LLAMA, {"keep": ["./data.jsonl"]}, "both learnt and kept"),
        (LLAMA, {"lora_rank": 10**9}, "Try a lower --lora_rank"),
        ("data.jsonl", {}, "name or folder first"),
        (LLAMA, {"max_kl": 0}, "max_kl"),
        (LLAMA, {"steps": 0}, "steps"),
        (LLAMA, {"max_length": 9999}, "max_length"),
    ],
)
def test_other_mistakes_are_refused_before_any_work(model, options, message):
    write_records("data.jsonl", [chat("Hi", "Hello")])
    with pytest.raises(InputError, match=message):
        tuning.tune(model, "data.jsonl", **{"output": "tuned"} | options)
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]


@pytest.mark.parametrize(("distinct", "held"), [(4, 0), (30, 3)])
def test_no_copy_of_a_held_out_example_is_trained_on(distinct, held):
    examples = [rows.Example.of([index, 1]) for index in range(distinct)] * 5
    first, second = ({x.tokens[0] for x in part} for part in reading.hold_out(examples, 0.1))
    assert (len(second), len(first | second), first & second) == (held, distinct, set())


def test_packing_loses_no_token_and_each_epoch_has_every_row_once():
    examples = [rows.Example.of([index] * (2 + index % 7)) for index in range(30)]
    packed = rows.pack(examples, 10)
    assert packed.tokens[packed.is_real].tolist() == [t for x in examples for t in x.tokens]
    assert packed.is_scored.sum() == sum(len(x.tokens) - 1 for x in examples)
    schedule, count = training.Schedule(9, 0.1, 3, 2, False, 0), len(packed.tokens)
    batches = [schedule.batch(packed, step) for step in range(count)]
    seen = np.concatenate([x.tokens[x.is_real.any(axis=-1), 0] for x in batches]).reshape(3, count)
    np.testing.assert_array_equal(np.sort(seen), [packed.tokens[:, 0]] * 3)
    assert seen[0].tolist() != seen[1].tolist()


def test_each_file_to_keep_has_its_own_limit_and_every_prompt_is_probed():
    Path("prompts.txt").write_text("a cat\n\nthe mat\n")
    keep = ["prompts.txt", write_records("asked.jsonl", [chat("Why?")])]
    options = tuning.Options(keep=keep, keep_kl=[0.2, 0.3])
    planned = job.prepare(shapes(LLAMA), [write_records("data.jsonl", facts("a"))], options)
    assert planned.limits == [0.01, 0.01, 0.01, 0.2, 0.2, 0.3]
    model = pretrained.load(LLAMA)
    parts = kept.sample(model, planned.sources[0])
    texts = sorted(model.tokenizer.decode(example.tokens) for example in parts.probe)
    starts = ['<s>\nQ:"a cat"\nA:', '<s>\nQ:"the mat"\nA:', "a cat", "the mat"]
    assert all(a.startswith(b) and a != b for a, b in zip(texts, starts, strict=True))
    assert {x.tokens.tobytes() for x in parts.probe}.isdisjoint(
        x.tokens.tobytes() for x in parts.fresh
    )


def test_less_memory_gives_remat_then_accumulation_then_a_refusal(monkeypatch):
    def plan(nbytes):
        monkeypatch.setattr(placement, "device_memory", lambda: nbytes)
        return placement.plan(shapes(LLAMA), lora_rank=None, shape=(8, 256), probed=2048)

    roomy = plan(1e12)
    tight = plan(roomy.nbytes)
    assert [roomy[:2], tight[:2]] == [(8, False), (8, True)]
    assert plan(tight.nbytes / 2).rows < 4
    with pytest.raises(InputError, match=r"GB on each of .* Try --lora_rank"):
        plan(1e6)
