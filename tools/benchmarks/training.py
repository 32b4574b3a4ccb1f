"""What a trainer pays: an update beside a first load, the GPU's memory in sleep, and rounds with an adapter."""

import argparse
import json
import random
import struct
import subprocess
import time
from pathlib import Path

from benchmarks import server
from benchmarks.client import BenchError, Client, Json
from benchmarks.measures import Ledger, print_row, rates_of
from benchmarks.options import count
from benchmarks.workloads import GREEDY, exactly, random_ids

RANK = 16
# Flash Next's, as outputs and inputs.
DELTANET = {"in_proj_qkv": (10240, 2560), "in_proj_z": (6144, 2560), "out_proj": (2560, 6144)}
ATTENTION = {"q_proj": (12288, 2560), "k_proj": (512, 2560), "v_proj": (512, 2560), "o_proj": (2560, 6144)}
SHARED_EXPERT = {"gate_proj": (640, 2560), "up_proj": (640, 2560), "down_proj": (2560, 640)}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--update", type=Path, metavar="FOLDER", help="time updates to these weights, and a sleep")
    parser.add_argument("--adapters", type=Path, metavar="FOLDER", help="write two for Flash Next here, and time them")
    parser.add_argument("--layers", type=count, default=48, help="of that model")
    server.declare(parser)


def _post(client: Client, path: str, body: Json) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    connection = client.connection()
    connection.request("POST", path, json.dumps(body), client.headers)
    response = connection.getresponse()
    if response.status != 200:
        raise BenchError(f"{path}: {response.read().decode()}")
    return time.perf_counter() - start


def _write_adapter(folder: Path, layers: int, with_shared: bool) -> None:
    header: Json = {}
    size = 0
    for layer in range(layers):
        blocks = {"self_attn": ATTENTION} if layer % 4 == 3 else {"linear_attn": DELTANET}
        for block, modules in (blocks | ({"mlp.shared_expert": SHARED_EXPERT} if with_shared else {})).items():
            for module, (outputs, inputs) in modules.items():
                for part, shape in (("A", [RANK, inputs]), ("B", [outputs, RANK])):
                    span = [size, size := size + 2 * shape[0] * shape[1]]
                    name = f"base_model.model.model.layers.{layer}.{block}.{module}.lora_{part}.weight"
                    header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    values = bytearray(random.Random(0).randbytes(size))
    values[1::2] = values[1::2].translate(bytes(0x39 | byte & 0x80 for byte in range(256)))  # about 2^-12 in size
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)


def _time_adapters(served: server.Server, folder: Path, layers: int, ledger: Ledger) -> None:
    client = served.client
    for name, with_shared in (("mixers", False), ("all", True)):
        _write_adapter(folder / name, layers, with_shared)
    print_row(("adapter", "streams", "ms a round", "over none"))
    plain: dict[int, float] = {}
    # A pass with an adapter visits every matrix that any loaded one changes, so the smaller one is timed first.
    for name in ("none", "mixers", "all"):
        if name != "none":
            _post(client, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve() / name)})
        for streams in (1, 16):
            settings = GREEDY | exactly(256) | {"model": client.model if name == "none" else name}
            bodies = [
                {"prompt": random_ids(str(index), 1024, served.vocabulary)} | settings for index in range(streams)
            ]
            for _ in range(2):
                replies = client.together(bodies)
                for index, reply in enumerate(replies):
                    ledger.note(f"{name} {index}", reply)
            milliseconds = 1000 / (rates_of(replies).rounds_a_second or 1)
            print_row((name, streams, milliseconds, milliseconds / plain.setdefault(streams, milliseconds)))


def _time_update(served: server.Server, folder: Path, ledger: Ledger) -> None:
    client = served.client
    body = {"prompt": random_ids("0", 300, served.vocabulary)} | GREEDY | exactly(32)
    print_row(("first load, s", served.ready_seconds))
    for _ in range(3):
        print_row(("update, s", _post(client, "/update_weights", {"weight_dir": str(folder.resolve())})))
        ledger.note("updated", client.alone(body))
    print_row(("sleep, s", _post(client, "/sleep", {})))
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
    print_row(("held asleep", subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()))
    print_row(("wake, s", _post(client, "/wake_up", {})))
    ledger.note("updated", client.alone(body))


def run(options: argparse.Namespace) -> bool:
    ledger = Ledger()
    with server.reach(options, options.serve) as served:
        if options.adapters:
            _time_adapters(served, options.adapters, options.layers, ledger)
        if options.update:
            _time_update(served, options.update, ledger)
    print(f"replies: {ledger}")
    return ledger.clean
