"""What a server holds when it has nothing to do."""

import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.client import Client, Json
from soaking.visits import Fault

SETTLING_SECONDS = 60


@dataclass
class Holdings:
    memory_mib: float  # resident, and not backed by a file
    gpu_mib: float  # in use on all GPUs, by any program
    descriptors: int


def await_health(client: Client, wanted: Json) -> None:
    deadline = time.monotonic() + SETTLING_SECONDS
    while not wanted.items() <= (health := client.look_up("/health") or {}).items():
        if not health or time.monotonic() > deadline:
            raise Fault(f"expected /health to come to {wanted}, found {health or 'no answer'}")
        time.sleep(0.02)


class Watch:
    def __init__(self, client: Client, pid: int) -> None:
        self.client = client
        self.folder = Path(f"/proc/{pid}")
        libraries = (self.folder / "maps").read_text()
        self.on_gpu = "/libcuda.so" in libraries
        # These keep freed memory back on purpose.
        self.sanitized = "/libasan." in libraries or "/libtsan." in libraries
        self.first = self._holdings()

    def _holdings(self) -> Holdings:
        kibibytes = re.findall(r"^Anonymous:\s*(\d+)", (self.folder / "smaps").read_text(), re.MULTILINE)
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used = subprocess.run(query, capture_output=True, text=True, check=False).stdout if self.on_gpu else ""
        return Holdings(
            sum(map(int, kibibytes)) / 1024, sum(map(int, re.findall(r"^\d+", used, re.MULTILINE))), self._descriptors()
        )

    def _descriptors(self) -> int:
        return len(list((self.folder / "fd").iterdir()))

    def at_rest(self) -> Holdings:
        """Waits until every lane, page and connection has been given back."""
        await_health(self.client, {"running": 0, "waiting": 0, "pages_used": 0})
        deadline = time.monotonic() + SETTLING_SECONDS
        while (found := self._descriptors()) > self.first.descriptors:
            if time.monotonic() > deadline:
                raise Fault(f"{found} descriptors stay open, and there were {self.first.descriptors} at the start")
            time.sleep(0.02)
        return self._holdings()
