"""Each picture in the docs is what the call above it sees."""

import re
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["masks.md", "functions.md"])
def test_every_picture_is_what_its_call_sees(name):
    page = (DOCS / name).read_text()
    blocks = re.findall(r"```python\n(.*?)```\n(?:```text\n(.*?)```)?", page, re.DOTALL)
    (setup, _), examples = blocks[0], [block for block in blocks if block[1]]
    assert len(examples) == page.count("```text") > 0

    names = {}
    exec(setup, names)
    keys, dim = names["v"].shape[1::2]
    names["v"].copy_(torch.eye(keys, dim)[:, None])  # the output then holds the weights
    for code, picture in examples:
        exec(code, names)
        weights = names.pop("out")[..., 0, :keys].reshape(-1, keys)
        rows = [" ".join("#" if weight > 0 else "." for weight in row) for row in weights]
        assert rows == picture.splitlines(), code
