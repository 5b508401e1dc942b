"""Lays out the chart of requests. Across, it measures in percent, so that it fits any width with no script."""

import math
from dataclasses import dataclass

from appliance.audit.summaries import Bucket

TOP, FLOOR = 10, 170
_THINNEST = 2  # One denial among thousands of requests must still show.
_LABELS = 6


@dataclass(frozen=True)
class Bar:
    bucket: Bucket
    x: float
    width: float
    allowed_y: float
    allowed_height: float
    denied_y: float
    denied_height: float
    label: str
    middle: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    allowed: int
    denied: int


def of(buckets: list[Bucket], label_format: str) -> Chart:
    step = _step(max(bucket.allowed + bucket.denied for bucket in buckets))
    scale, slot, every = (FLOOR - TOP) / (4 * step), 100 / len(buckets), math.ceil(len(buckets) / _LABELS)
    bars = []
    for index, bucket in enumerate(buckets):
        allowed, denied = (max(count * scale, _THINNEST) if count else 0 for count in (bucket.allowed, bucket.denied))
        label = f"{bucket.start:{label_format}}" if index % every == every // 2 else ""
        across = (slot * (index + 0.16), slot * 0.68)
        down = (FLOOR - allowed, allowed, FLOOR - allowed - denied, denied)
        x, width, *heights = (round(value, 2) for value in (*across, *down))
        bars.append(
            Bar(bucket, x, width, heights[0], heights[1], heights[2], heights[3], label, round(x + width / 2, 2))
        )
    ticks = [(FLOOR - line * step * scale, _short(line * step)) for line in range(5)]
    return Chart(bars, ticks, sum(bucket.allowed for bucket in buckets), sum(bucket.denied for bucket in buckets))


def _step(highest: int) -> int:
    """Return the smallest round step of which four reach `highest`."""
    power = 10 ** max(len(str(highest // 4)) - 1, 0)
    return next(step for tenths in (10, 15, 20, 30, 50, 80, 100) if 4 * (step := power * tenths // 10) >= highest)


def _short(count: int) -> str:
    for unit, letter in ((10**6, "M"), (1000, "k")):
        if count >= unit:
            return f"{count / unit:g}{letter}"
    return str(count)
