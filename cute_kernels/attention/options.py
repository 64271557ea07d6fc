"""What an attention call asks for, beyond q, k and v."""

from typing import Any, NamedTuple

MASKS = {False: "none", True: "bottom_right", "top_left": "top_left"}  # by the value of `causal`
_CAUSAL = {mask: causal for causal, mask in MASKS.items()}


class Options(NamedTuple):
    """Passed whole, except into ops and autograd functions, which must see each field."""

    mask: str
    scale: float | None
    deterministic: bool

    def diagonal(self, q_len: int, k_len: int) -> int:
        """Query `i` sees the keys up to `i + diagonal`."""
        return {"none": k_len, "bottom_right": k_len - q_len, "top_left": 0}[self.mask]

    def for_reference(self) -> dict[str, Any]:
        return {"causal": _CAUSAL[self.mask], "scale": self.scale}


# The fields, for an op. A Scalar, unlike a float, may be symbolic, as one read from a tensor is.
SCHEMA = "str mask, Scalar? scale, bool deterministic"
