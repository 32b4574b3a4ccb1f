#!/usr/bin/env python3
"""Prints src/checkpoint/blocks/grids.h, from the tables of the `gguf` package."""

import textwrap

import numpy as np
from gguf import quants

HEAD = """\
// The grids of GGUF's IQ types, as tools/gguf_grids.py prints them. They are data of the `gguf` package:
// Copyright (c) 2023 Georgi Gerganov, under the MIT licence in grids.notice.
//
// An entry gives each value's rank among those of its grid: four of 3 bits in IQ3's, and else eight of 2, lowest first.
#pragma once

#include <cstdint>

namespace lockstep {

// clang-format off
inline constexpr uint16_t kGridEntries[] = {"""
TAIL = """\
};
// clang-format on

}  // namespace lockstep"""


def main() -> None:
    print(HEAD)
    for kind in (quants.IQ3_S, quants.IQ3_XXS, quants.IQ2_S, quants.IQ2_XS, quants.IQ2_XXS, quants.IQ1_S):
        kind.init_grid()  # type: ignore[no-untyped-call]
        grid = np.asarray(kind.grid)[0, 0]
        bits = 3 if grid.shape[1] == 4 else 2
        entries = np.searchsorted(np.unique(grid), grid) @ (1 << bits * np.arange(grid.shape[1]))
        print(f"  // {kind.__name__}")
        print(textwrap.indent(textwrap.fill(" ".join(f"{entry}," for entry in entries), 118), "  "))
    print(TAIL)


if __name__ == "__main__":
    main()
