"""Adds up the test cases in the reports of ./check, one folder a stage, and prints the closing line."""

import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CLOSING_LINE = re.compile(r"(\d+) passed, (\d+) failed(?:, (\d+) skipped)?$", re.MULTILINE)
OUTCOMES = ("passed", "failed", "skipped")


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("skipped") is not None or case.get("status") == "notrun":
        return "skipped"
    return "passed"


def count_stage(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for report in folder.glob("*.xml"):
        try:
            counts.update(outcome(case) for case in ElementTree.parse(report).iter("testcase"))
        except ElementTree.ParseError:
            counts["failed"] += 1
    for report in folder.glob("*.txt"):
        for numbers in CLOSING_LINE.findall(report.read_text(errors="replace"))[-1:]:
            counts.update({name: int(number or 0) for name, number in zip(OUTCOMES, numbers, strict=True)})
    # A linter, a build or a crashed program reports no case, and must still show.
    if (folder / "failed").exists():
        counts["failed"] = max(counts["failed"], 1)
    return counts


def main() -> int:
    total = sum((count_stage(folder) for folder in Path(sys.argv[1]).iterdir()), Counter[str]())
    print(", ".join(f"{total[name]} {name}" for name in OUTCOMES))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
