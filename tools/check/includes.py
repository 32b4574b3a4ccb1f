"""Checks that includes point down the list of layers, and that device and SIMD headers stay in their backends."""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top. Layers on one line may not include each other.
LAYERS = (
    ("cli",),
    ("server", "diagnostics"),
    ("engine", "ranks"),
    ("models",),
    ("backends/cpu", "backends/cuda"),
    ("ops",),
    ("text",),
    ("checkpoint",),
    ("media",),
    ("base",),
)
DEPTH = {layer: depth for depth, peers in enumerate(LAYERS) for layer in peers}

# Downward includes that would still break a layer's promise.
FORBIDDEN = {
    "engine": ("text", "backends/cpu", "backends/cuda"),
    "models": ("text", "backends/cpu", "backends/cuda"),
}
CONFINED = {
    "backends/cuda": re.compile(r"cuda[\w/]*\.h|cuda/|cub/|cooperative_groups"),
    "backends/cpu": re.compile(r"hwy/|\w+intrin\.h|arm_neon\.h"),
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
SUFFIXES = (".h", ".cpp", ".cu", ".cuh")


def layer_of(path: str) -> str | None:
    return next((layer for layer in DEPTH if path.startswith(layer + "/")), None)


def objection(layer: str, header: str) -> str | None:
    target = layer_of(header)
    if target is None:
        owner = next((owner for owner, pattern in CONFINED.items() if pattern.match(header)), layer)
        return None if owner == layer else f"only {owner} may include it"
    if target != layer and (DEPTH[target] <= DEPTH[layer] or target in FORBIDDEN.get(layer, ())):
        return f"{layer} may not include {target}"
    return None


def problems(root: Path) -> Iterator[str]:
    for file in sorted(path for path in root.rglob("*") if path.suffix in SUFFIXES):
        name = file.relative_to(root).as_posix()
        layer = layer_of(name)
        if layer is None:
            yield f"{file}: its folder is not in the list of layers"
            continue
        for number, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            header = match[1]
            if header.startswith("."):
                header = posixpath.normpath(posixpath.join(posixpath.dirname(name), header))
            if reason := objection(layer, header):
                yield f"{file}:{number}: {match[1]}: {reason}"


def main() -> int:
    found = list(problems(Path(sys.argv[1])))
    for problem in found:
        print(problem)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
