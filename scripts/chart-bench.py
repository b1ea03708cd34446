#!/usr/bin/env python3
"""Draw the chart of docs/performance.md: aenv bench starts pauses --output json | scripts/chart-bench.py"""

import json
import sys
from html import escape

_CHANGED = "300 MB in use, 10 MB changed"
# For each bar: its label, and the row's measure and baseline. A bar without a baseline is aenv's own.
PANELS = {
    "Start, until the agent answers": [
        ("aenv, with ready_machines", "Start with ready_machines", ""),
        ("aenv", "Start", ""),
        ("The bare VMM's restore", "Start", "floor"),
        ("aenv, with no standby", "Start with no standby", ""),
        ("A cold boot", "Start", "cold boot"),
    ],
    f"Pause, {_CHANGED}": [
        ("aenv", f"Pause, {_CHANGED}", ""),
        ("Full snapshot, booted guest", f"Pause, {_CHANGED}", "full snapshot, booted"),
        ("Full snapshot, restored guest", f"Pause, {_CHANGED}", "full snapshot, restored"),
        ("gVisor", f"Pause, {_CHANGED}", "gVisor"),
    ],
    "Resume, the same guest": [
        ("aenv", f"Resume, {_CHANGED}", ""),
        ("gVisor", f"Resume, {_CHANGED}", "gVisor"),
    ],
    "A shell's loop in the guest": [("aenv", "A shell's loop", ""), ("gVisor", "A shell's loop", "gVisor")],
}
_WIDTH, _LEFT, _LONGEST, _LINE = 720, 210, 420, 22


def median(rows: list[dict], measure: str, baseline: str) -> float:
    for row in rows:
        if row["measure"] == measure and baseline in ("", row["baseline"]):
            return row["baselineMedian" if baseline else "median"]
    sys.exit(f"the figures have no row {measure!r}; run the suites starts and pauses, with runsc installed")


def chart(report: dict) -> str:
    parts, y = [], _LINE

    def text(x: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y}"{style}>{escape(words, quote=False)}</text>')

    for title, bars in PANELS.items():
        text(12, title, ' font-weight="bold"')
        values = [median(report["rows"], measure, baseline) for _, measure, baseline in bars]
        for (label, _, baseline), value in zip(bars, values, strict=True):
            y += _LINE
            width, colour = _LONGEST * value / max(values), "#9aa4b0" if baseline else "#1f6feb"
            text(_LEFT - 8, label, ' text-anchor="end"')
            parts.append(f'<rect x="{_LEFT}" y="{y - 13}" width="{width:.1f}" height="16" fill="{colour}"/>')
            text(_LEFT + width + 6, f"{value:,.0f} ms")
        y += _LINE * 3 // 2
    platform = report["platform"]
    setting = f"{platform['vmm']} {platform['version']}, {platform['accelerator']}"
    text(
        12,
        f"Medians; shorter is better, and each panel has its own scale. VMM: {setting}.",
        ' fill="#57606a"',
    )
    size = f'width="{_WIDTH}" height="{y + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.load(sys.stdin)))
