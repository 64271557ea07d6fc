"""What an attention call asks for, beyond q, k and v."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from cute_kernels.attention.kernels.params import OPEN, Extras, Window

MASKS = {False: "none", True: "bottom_right", "top_left": "top_left"}  # by the value of `causal`

_EXTRAS = Extras._fields[: Extras._fields.index("block_lists")]  # those that a caller gives
_NUMBERS = ("dropout_p", "softcap")


class Options(NamedTuple):
    """Passed whole, except into ops and autograd functions, which must see each field."""

    mask: str
    scale: float | None
    deterministic: bool
    left: int | None = None
    right: int | None = None
    extras: Extras | None = None

    @property
    def window(self) -> Window:
        left, right = (OPEN if s is None else min(s, OPEN) for s in (self.left, self.right))
        return Window(left, right if self.mask == "none" else 0, int(self.mask != "top_left"))

    def flat(self) -> tuple[Any, ...]:
        """The `FIELDS`. A plain call leaves off the unused ones, as each costs host time."""
        fields = self.mask, self.scale, self.deterministic
        if self.extras is not None:
            return *fields, self.left, self.right, *self.extras[: len(_EXTRAS)]
        if self.left is None and self.right is None:
            return fields
        return *fields, self.left, self.right

    @staticmethod
    def from_flat(fields: tuple[Any, ...]) -> "Options":
        if len(fields) > 5 and any(field is not None for field in fields[5:]):
            return Options._make((*fields[:5], Extras(*fields[5:])))
        return Options(*fields[:5])


def extras_key(extras: Extras) -> Hashable:
    """What a plan may depend on: which extras there are, and their shapes and dtypes."""
    return tuple([None if x is None else type(x) is float or (x.shape, x.dtype) for x in extras])


FIELDS = (*Options._fields[:5], *_EXTRAS)
# The fields, for an op. A Scalar, unlike a float, may be symbolic, as one read from a tensor is.
SCHEMA = (
    "str mask, Scalar? scale, bool deterministic, SymInt? left=None, SymInt? right=None, "
    + ", ".join(f"{'Scalar' if name in _NUMBERS else 'Tensor'}? {name}=None" for name in _EXTRAS)
)
