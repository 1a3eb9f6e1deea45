import json
from pathlib import Path

from tests.pretrained.write_language_samples import SAMPLES

GPT2, LLAMA = SAMPLES / "gpt2", SAMPLES / "llama"


def write_records(path, records):
    Path(path).write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return Path(path)


def facts(answer, count=20):
    return [{"prompt": f"Item {index} is", "completion": f" {answer}"} for index in range(count)]


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}
