"""Draws total against per-stream rate as SVG, from what `figures --json` wrote."""

import argparse
import math
from html import escape
from pathlib import Path

from benchmarks.client import BenchError, Json
from benchmarks.figures import read_results

WIDTH, HEIGHT = 720, 440
LEFT, RIGHT, TOP, BOTTOM = 76, 690, 44, 384
FONT = 'font-family="sans-serif" font-size="13"'
COLOURS = ("#0969da", "#cf222e", "#1a7f37", "#8250df", "#9a6700", "#57606a")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    parser.add_argument("--modes", default="greedy,sampled", help="a line for each (default: %(default)s)")
    parser.add_argument("--title", help="default: the model's name")


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to past `largest`."""
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 7 > largest)
    return [step * index for index in range(int(largest * 1.03 / step) + 2)]


def _text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def draw(lines: dict[str, list[Json]], title: str) -> str:
    points = [point for line in lines.values() for point in line]
    across, up = (_ticks(max(point[key] for point in points)) for key in ("per_stream", "total"))

    def x_of(rate: float) -> float:
        return LEFT + (RIGHT - LEFT) * rate / across[-1]

    def y_of(rate: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * rate / up[-1]

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {FONT}>',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        _text(WIDTH / 2, 26, title, more='font-size="15"'),
        _text((LEFT + RIGHT) / 2, HEIGHT - 14, "tokens a second, one stream (each point names its number of streams)"),
        _text(-(TOP + BOTTOM) / 2, 20, "tokens a second, all streams", more='transform="rotate(-90)"'),
    ]
    for tick in across:
        parts.append(f'<path d="M{x_of(tick):.1f} {TOP}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(x_of(tick), BOTTOM + 18, f"{tick:,g}"))
    for tick in up:
        parts.append(f'<path d="M{LEFT} {y_of(tick):.1f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 8, y_of(tick) + 4, f"{tick:,g}", "end"))
    for index, (name, line) in enumerate(lines.items()):
        colour = COLOURS[index % len(COLOURS)]
        places = [(x_of(point["per_stream"]), y_of(point["total"])) for point in line]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<g fill="{colour}"><polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for point, (x, y) in zip(line, places, strict=True):
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5"/>')
            parts.append(_text(x, y + (18 if index % 2 else -9), str(point["streams"])))
        parts.append(_text(RIGHT - 8, TOP + 18 * (index + 1), name, "end") + "</g>")
    return "\n".join([*parts, "</svg>\n"])


def run(options: argparse.Namespace) -> bool:
    lines: dict[str, list[Json]] = {}
    for path in options.results:
        results = read_results(path)
        for mode in options.modes.split(","):
            if line := [point for point in results["decoding"] if point["mode"] == mode and point["total"]]:
                name = f"{path.stem}, {mode}" if len(options.results) > 1 else mode
                lines[name] = sorted(line, key=lambda point: point["streams"])
    if not lines:
        raise BenchError(f"the results hold no decoding rates in the modes {options.modes}")
    options.output.write_text(draw(lines, options.title or results["model"]))
    return True
