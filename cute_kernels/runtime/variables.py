"""Environment variables that hold a number."""

import os


def whole_number(name: str) -> int | None:
    """None if the variable is unset or empty."""
    text = os.environ.get(name)
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{name} is {text!r}; use a whole number from 1 up, or leave it unset")
    return int(text)


def switch(name: str) -> bool:
    text = os.environ.get(name, "")
    if text not in ("", "0", "1"):
        raise ValueError(f"{name} is {text!r}; use 1 or 0, or leave it unset")
    return text == "1"
