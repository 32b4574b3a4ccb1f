"""What `lockstep bench` counts. Its times are not judged here."""

import pytest
from served import TOY, command, run

EXPERTS, CHOSEN = 8, 3


def bench(*flags):
    result = run(command("bench", TOY, "--repeats", 1, *flags))
    assert result.returncode == 0, result.stderr
    _, *tables, totals = result.stdout.split("\n\n")
    by_op = [{line[:36].rstrip(): line[36:].split() for line in table.splitlines()[2:]} for table in tables]
    return by_op, {line[:48].rstrip(): line[48:].split() for line in totals.splitlines()[1:]}


def test_every_combination_is_measured_with_its_bytes_and_experts():
    (plain, drafted, _, _, prompt), totals = bench(
        "--lanes", "1,3", "--rows", "1,4", "--context", 70, "--prompt-rows", 64
    )
    windows = [f"lanes {lanes}, rows {rows}, context 70" for lanes in (1, 3) for rows in (1, 4)]
    assert list(totals) == [*windows, "prompt rows 64, context 70"]
    assert float(totals[windows[0]][-1]) == CHOSEN
    assert CHOSEN < float(totals[windows[3]][-1]) <= EXPERTS

    assert not [op for op in plain if op.startswith("head")]
    assert "head experts" in drafted
    assert "head attend" in prompt
    assert "head experts" not in prompt
    # Four DeltaNet layers each read one bf16 matrix, and read and write the state of six heads.
    assert float(plain["linear [2060, 128]"][3]) == pytest.approx(4 * 2060 * 128 * 2 / 1e6, rel=0.1)
    assert float(plain["deltanet"][3]) == pytest.approx(4 * 2 * 6 * 128 * 128 * 4 / 1e6, rel=0.1)


def test_the_deltanet_ablation_launches_once_a_lane():
    flags = ["--lanes", 4, "--rows", 2, "--context", 8]
    (batched,), _ = bench(*flags)
    (split,), _ = bench(*flags, "--ablate", "deltanet-lanes")
    assert int(split["deltanet"][0]) == 4 * int(batched["deltanet"][0])


def test_a_bad_list_is_refused():
    result = run(command("bench", TOY, "--lanes", "1,,2"))
    assert result.returncode != 0
    assert "--lanes" in result.stderr
