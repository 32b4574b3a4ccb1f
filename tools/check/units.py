"""Prints the host translation units of a build folder, for clang-tidy."""

import json
import sys
from pathlib import Path


def main() -> None:
    commands = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
    print("\n".join(sorted({entry["file"] for entry in commands if "nvcc" not in entry["command"].split()[0]})))


if __name__ == "__main__":
    main()
