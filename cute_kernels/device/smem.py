"""Matrices in swizzled shared memory.

A matrix is stored as panels, side by side. A panel holds `span` bytes (32, 64 or 128) of every row,
and within it the 16-byte chunks of a row are permuted by an XOR with the row's number, so that
eight rows of one column fall into different banks. TMA writes this layout and `wgmma` reads it;
`cp.async`, `ldmatrix` and `stmatrix` reach it through `SmemTile.address_of`.
"""

from dataclasses import dataclass, replace

from cutlass import Int32, Uint8, cute

from cute_kernels.device.integers import Index, quotient, remainder


@dataclass(frozen=True)
class SmemTile:
    """A view of a matrix in shared memory. Its rows are contiguous unless it is `transposed`."""

    address: Index  # of the panel row that holds the first element
    lines: int  # the extent across contiguous runs
    width: int  # the extent along them
    itemsize: int
    span: int
    panel_bytes: int
    skew: Index = 0  # bytes from the start of that panel row to the first element
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return (self.width, self.lines) if self.transposed else (self.lines, self.width)

    @property
    def T(self) -> "SmemTile":
        return replace(self, transposed=not self.transposed)

    @property
    def panel_width(self) -> int:
        return self.span // self.itemsize

    @property
    def panels(self) -> int:
        return -(-self.width // self.panel_width)

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    def stage(self, index: Index) -> "SmemTile":
        """The `index`-th of the equal tiles that were allocated together."""
        return replace(self, address=self.address + index * self.nbytes)

    def rows(self, first: Index, count: int) -> "SmemTile":
        return self._along(first, count) if self.transposed else self._across(first, count)

    def cols(self, first: Index, count: int) -> "SmemTile":
        return self.T.rows(first, count).T

    def _across(self, first: Index, count: int) -> "SmemTile":
        """`first` is a multiple of 8, the swizzle's period."""
        if count == self.lines:
            return self
        return replace(self, address=self.address + first * self.span, lines=count)

    def _along(self, first: Index, count: int) -> "SmemTile":
        """The part starts with a panel, or lies within one."""
        if count == self.width:
            return self
        offset = first * self.itemsize
        address = self.address + quotient(offset, self.span) * self.panel_bytes
        skew = 0 if count % self.panel_width == 0 else remainder(offset, self.span)
        return replace(self, address=address, width=count, skew=self.skew + skew)

    def address_of(self, line: Index, offset: Index, step: tuple[int, int] = (0, 0)) -> Index:
        """The address of the element at `offset` in `line`, both moved on by a constant `step`.

        The step, whose lines are a multiple of 8, mostly ends in the instruction's immediate
        field, so a thread needs few address registers for a whole tile.
        """
        panel, inside = divmod(step[1] * self.itemsize, self.span)
        start = line * self.span
        byte = (self.skew + offset * self.itemsize + inside) ^ ((start >> 3) & (self.span - 16))
        return self.address + (start + byte) + (step[0] * self.span + panel * self.panel_bytes)


@dataclass(frozen=True)
class Run:
    """Plain bytes in shared memory, in stages like a tile's."""

    address: Index
    nbytes: int

    def stage(self, index: Index) -> "Run":
        return replace(self, address=self.address + index * self.nbytes)


class SharedMemory:
    """Hands out a block's dynamic shared memory while the kernel is traced.

    Tiles come from the bottom and small things from the top, so no alignment leaves a gap.
    """

    def __init__(self, capacity: int) -> None:
        base = Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint())
        # Without the shuffle, inner loops derive it again from a slow special register.
        self.base = cute.arch.make_warp_uniform(base)
        self.bottom, self.top = 0, capacity

    def take(self, size: int) -> Int32:
        """`size` is a multiple of 16."""
        self.top -= size
        assert self.bottom <= self.top, "the config undercounts this kernel's shared memory"
        return self.base + self.top

    def run(self, size: int, stages: int) -> Run:
        return Run(self.take(stages * size), size)

    def tile(
        self, lines: int, width: int, stages: int = 1, *, itemsize: int = 2, span: int = 128
    ) -> SmemTile:
        address = self.base + self.bottom
        tile = SmemTile(address, lines, width, itemsize, span, panel_bytes=lines * span)
        self.bottom += stages * tile.nbytes
        assert self.bottom <= self.top, "the config undercounts this kernel's shared memory"
        assert self.bottom % 1024 == 0, "the next tile would not start with a swizzle pattern"
        return tile
