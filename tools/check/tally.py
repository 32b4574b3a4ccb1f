"""Adds up the cases in the reports of ./check, one folder a stage, lists the skips, and prints the closing line."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

CLOSING_LINE = re.compile(r"(\d+) passed, (\d+) failed", re.MULTILINE)
SKIP_LINE = re.compile(r"^skip +(.*)", re.MULTILINE)
SOURCE_LINE = re.compile(r"^\S+:\d+\n")  # GoogleTest puts it before the reason
EXPECTED_SKIPS = Path(__file__).parents[2] / "tests" / "expected_skips.txt"


@dataclass
class Tally:
    passed: int = 0
    failed: int = 0
    skips: Counter[str] = field(default_factory=Counter)  # by reason

    def add_case(self, case: ElementTree.Element) -> None:
        if case.find("failure") is not None or case.find("error") is not None:
            self.failed += 1
        elif (skip := case.find("skipped")) is not None:
            self.skips[SOURCE_LINE.sub("", skip.get("message", "")).strip() or "no reason given"] += 1
        elif case.get("status") == "notrun":
            self.skips["disabled"] += 1
        else:
            self.passed += 1

    def add_stage(self, folder: Path) -> None:
        failed_before = self.failed
        for report in folder.glob("*.xml"):
            try:
                for case in ElementTree.parse(report).iter("testcase"):
                    self.add_case(case)
            except ElementTree.ParseError:
                self.failed += 1
        for report in folder.glob("*.txt"):
            text = report.read_text(errors="replace")
            self.skips.update(SKIP_LINE.findall(text))
            for passed, failed in CLOSING_LINE.findall(text)[-1:]:
                self.passed += int(passed)
                self.failed += int(failed)
        # A linter, a build or a crashed program reports no case, and must still show.
        if (folder / "failed").exists():
            self.failed = max(self.failed, failed_before + 1)


def main() -> int:
    tally = Tally()
    for folder in Path(sys.argv[1]).iterdir():
        tally.add_stage(folder)
    expected = [line for line in EXPECTED_SKIPS.read_text().splitlines() if line and not line.startswith("#")]
    skipped = 0
    for reason, count in sorted(tally.skips.items()):
        if any(line in reason for line in expected):
            skipped += count
            print(f"skipped {count}: {reason}")
        else:
            tally.failed += count
            print(f"FAILED {count}, by a skip that {EXPECTED_SKIPS.name} does not list: {reason}")
    print(f"{tally.passed} passed, {tally.failed} failed, {skipped} skipped")
    return 1 if tally.failed else 0


if __name__ == "__main__":
    sys.exit(main())
