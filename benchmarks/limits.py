"""How near a time comes to what the card could do at best."""

from typing import NamedTuple

from benchmarks.measure import Result


class Peaks(NamedTuple):
    """From the data sheet, without sparsity."""

    tflops: float  # in 16 bits; the rate is in inverse proportion to the operands' bits
    terabytes: float  # a second, of DRAM


PEAKS = {
    "NVIDIA H100 80GB HBM3": Peaks(989.5, 3.35),
    "NVIDIA H200": Peaks(989.5, 4.8),
    "NVIDIA A100-SXM4-40GB": Peaks(312, 1.555),
    "NVIDIA A100-SXM4-80GB": Peaks(312, 2.039),
    "NVIDIA A100 80GB PCIe": Peaks(312, 1.935),
}


def speed(row: Result, card: str) -> tuple[str, str]:
    """Our rate in whichever unit binds, and its share of the card's peak if that is known."""
    time, peaks = row.microseconds.get("ours"), PEAKS.get(card)
    if not time or not (row.flops or row.bytes):
        return "", ""
    tflops, terabytes = ((work or 0) / time / 1e6 for work in (row.flops, row.bytes))
    arithmetic, traffic = f"{tflops:,.0f} TFLOP/s", f"{terabytes:.2f} TB/s"
    if peaks is None:
        return arithmetic if row.flops else traffic, ""
    shares = (
        (tflops * row.bits / 16 / peaks.tflops, arithmetic),
        (terabytes / peaks.terabytes, traffic),
    )
    share, rate = max(shares)
    return rate, f"{share:.0%}"
