"""Which scales and zero points a GEMM has, and where its kernel applies each. Pure Python."""

from dataclasses import dataclass, replace

FP8 = ("float8_e4m3fn", "float8_e5m2")
BITS = {"float16": 16, "bfloat16": 16, "int8": 8, "int4": 4} | dict.fromkeys(FP8, 8)
BLOCK = 128
COARSE = 64  # columns for each of the scales in a stage, unless every column has its own
FACTORS = ("scale_a", "scale_b", "zero_a", "zero_b")


@dataclass(frozen=True)
class Spread:
    """How many values a scale or zero point has: "one", one for "each" element, or for "blocks"."""

    across: str  # M for a's, N for b's
    along: str  # K


@dataclass(frozen=True)
class Quantization:
    """An operand stands for `scale * (values - zero)`."""

    scale_a: Spread | None = None
    scale_b: Spread | None = None
    zero_a: Spread | None = None
    zero_b: Spread | None = None
    fast_accum: bool = False
    group_size: int = 0  # of an int4 operand, which holds its own scales; at most BLOCK

    @property
    def transposed(self) -> "Quantization":
        a, b = (self.scale_a, self.zero_a), (self.scale_b, self.zero_b)
        return replace(self, scale_a=b[0], zero_a=b[1], scale_b=a[0], zero_b=a[1])

    @property
    def given(self) -> dict[str, Spread]:
        return {name: spread for name in FACTORS if (spread := getattr(self, name))}

    def is_fused(self, dtypes: tuple[str, str]) -> bool:
        """Whether a kernel applies these. If not, the operands must be dequantized first."""
        spreads = self.given.values()
        if BITS[dtypes[0]] != BITS[dtypes[1]]:
            return all(spread.along != "each" or spread.across == "one" for spread in spreads)
        allowed = ("one",) if self.zero_a or self.zero_b else ("one", "blocks")
        return all(spread.along in allowed for spread in spreads)

    def method(self, dtypes: tuple[str, str], fp8_cores: bool) -> str:
        """How a stage reaches the sums; see `products`."""
        if BITS[dtypes[0]] != BITS[dtypes[1]]:
            return "decoded"
        drifts = dtypes[0] in FP8 and fp8_cores and not self.fast_accum
        return "promoted" if drifts or self.staged(dtypes, (1, 1, 1)) else "direct"

    def staged(self, dtypes: tuple[str, str], tile: tuple[int, int, int]) -> dict[str, int]:
        """Those that the K loop needs, with their count in a stage. The epilogue has the rest."""
        (m, n, k), mixed = tile, BITS[dtypes[0]] != BITS[dtypes[1]]

        def count(name: str, spread: Spread) -> int:
            if spread.along == "each":
                return k
            return m if name.endswith("a") else n if spread.across == "each" else 256 // COARSE

        return {
            name: count(name, spread)
            for name, spread in self.given.items()
            if spread.along != "one" or (mixed and name.startswith("zero"))
        }

    def extras(self, dtypes: tuple[str, str]) -> list[str]:
        """The tensors that come with the operands. A zero point needs the other operand's sums."""
        sums = [("sums_a", self.zero_b), ("sums_b", self.zero_a)]
        return [*self.given, *(name for name, zero in sums if zero and dtypes[0] == dtypes[1])]


UNQUANTIZED = Quantization()


def int4_strip_bytes(group_size: int) -> int:
    """Of 16 rows by BLOCK of K: the codes, then a word for each row and group."""
    return 16 * (BLOCK // 2 + 4 * (BLOCK // group_size))
