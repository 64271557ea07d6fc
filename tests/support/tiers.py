"""The quick tier, which runs by default, and the full one, which `--full` adds to it.

The tiers divide only the tests that need no GPU, so `-m gpu` runs all of those that do.
"""

from hypothesis import settings

is_full = False  # set before any test is imported


def is_quick(item):
    if item.get_closest_marker("gpu"):
        return True
    if item.get_closest_marker("full"):
        return False
    return all(
        item.callspec.params[name] in (kept if isinstance(kept, list) else [kept])
        for marker in item.iter_markers("full_except")
        for name, kept in marker.kwargs.items()
    )


def examples(count):
    """Decorator: Hypothesis draws this many examples, and in the quick tier a tenth."""
    return settings(max_examples=count if is_full else count // 10)
