"""A measurement of the product beside its baseline from the same run, and how it is shown."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Row:
    """With a baseline the figure is a ratio of medians, and without one the product's median."""

    measure: str
    unit: str
    samples: Sequence[float]
    baseline: str = ""
    baseline_samples: Sequence[float] = ()
    # "times" is the product over the baseline, and the others are the baseline over the product.
    ratio: Literal["faster", "less", "times"] = "times"
    at_least: float | None = None
    at_most: float | None = None
    # The baseline is another product, and the lower median wins.
    is_contest: bool = False
    # The samples are the growth of the whole host's memory, to which other programs add their own.
    is_host_memory: bool = False

    @property
    def is_void(self) -> bool:
        """Sandboxes take memory, so a host that has not grown shows what others have freed."""
        return self.is_host_memory and min([*self.samples, *self.baseline_samples]) <= 0

    @property
    def figure(self) -> float:
        ours = statistics.median(self.samples)
        if not self.baseline_samples:
            return ours
        theirs = statistics.median(self.baseline_samples)
        return ours / theirs if self.ratio == "times" else theirs / ours

    @property
    def met(self) -> bool | None:
        if self.is_void:
            return None
        if self.at_least is not None:
            return self.figure >= self.at_least
        return None if self.at_most is None else self.figure <= self.at_most

    @property
    def winner(self) -> str | None:
        if self.is_void or not self.is_contest:
            return None
        we_win = statistics.median(self.samples) < statistics.median(self.baseline_samples)
        return "aenv" if we_win else self.baseline

    def as_json(self) -> dict[str, object]:
        return {
            "measure": self.measure,
            "unit": self.unit,
            "samples": len(self.samples),
            "median": statistics.median(self.samples),
            "p99": percentile(self.samples, 99),
            "baseline": self.baseline or None,
            "baselineMedian": statistics.median(self.baseline_samples) if self.baseline_samples else None,
            "ratio": self.ratio if self.baseline_samples else None,
            "figure": self.figure,
            "atLeast": self.at_least,
            "atMost": self.at_most,
            "met": self.met,
            "winner": self.winner,
            "void": self.is_void,
        }

    def as_cells(self) -> tuple[str, ...]:
        def amount(value: float) -> str:
            return f"{value:,.{0 if value >= 100 else 1}f} {self.unit}".rstrip()

        baseline = ratio = target = ""
        if self.baseline_samples:
            baseline = f"{self.baseline}: {amount(statistics.median(self.baseline_samples))}"
            ratio = f"{self.figure:.2f}x {self.ratio}".removesuffix(" times")
        if self.is_void:
            target = "VOID: the host was not quiet"
        elif self.met is not None:
            bound = f"<= {self.at_most:g}" if self.at_least is None else f">= {self.at_least:g}"
            target = f"{bound} {'met' if self.met else 'MISSED'}"
        elif self.winner:
            target = f"{self.winner} wins"
        p99 = amount(percentile(self.samples, 99)) if len(self.samples) > 1 else ""
        return self.measure, amount(statistics.median(self.samples)), p99, baseline, ratio, target


HEADINGS = ("Measure", "Median", "p99", "Baseline", "Ratio", "Target")


def percentile(samples: Sequence[float], rank: int) -> float:
    """The nearest rank: with fewer than 100 samples, the 99th is the largest."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


@contextmanager
def timed(samples: list[float]) -> Iterator[None]:
    """Append the block's duration in milliseconds."""
    start = time.perf_counter()
    yield
    samples.append((time.perf_counter() - start) * 1000)
