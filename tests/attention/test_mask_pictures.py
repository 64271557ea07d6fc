"""Each picture in docs/masks.md is what the call above it sees."""

import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "masks.md"


def test_every_picture_is_what_its_call_sees():
    page = PAGE.read_text()
    blocks = re.findall(r"```python\n(.*?)```\n(?:```text\n(.*?)```)?", page, re.DOTALL)
    (setup, _), *examples = blocks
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
