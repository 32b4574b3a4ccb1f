"""Repositories of GGUF files."""

import json

import pytest
from checkpoint_files import TOYS, assert_refused, info, lockstep
from gguf_files import converted, converted_tower
from mock_hub import NAME

TOY = TOYS / "seeing-qwen3.5"
COMPANIONS = ["MTP/mtp-toy-shared-Q8_0.gguf", "mmproj-BF16.gguf"]


@pytest.fixture(scope="module")
def files():
    whole = converted(TOY)
    trunk = whole.only(lambda name: not name.startswith("blk.4."))
    head = whole.only(lambda name: name.startswith("blk.4.")).file()
    return {
        "README.md": b"A toy.",
        "config.json": (TOY / "config.json").read_bytes(),
        "imatrix_toy.gguf": b"GGUF",
        "toy-Q4_K_M.gguf": trunk.file(),
        "toy-UD-Q4_K_M.gguf": trunk.file() + bytes(32),
        **trunk.files("UD-Q8_K_XL/toy-UD-Q8_K_XL", 3),
        "MTP/mtp-toy-BF16.gguf": head + bytes(32),
        COMPANIONS[0]: head,
        "mmproj-F32.gguf": b"GGUF",
        COMPANIONS[1]: converted_tower(TOY).only(bool, **{"general.name": "as converters leave it"}).file(),
    }


@pytest.fixture
def repository(hub, files):
    hub.files = dict(files)
    return hub


def cached_files(hub):
    snapshot = hub.cache / "snapshots" / hub.commit
    return sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf"))


def listed(hub):
    return {model["name"]: model["whole"] for model in json.loads(lockstep("models", "--json", **hub.variables).stdout)}


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        (":q4_k_m", ["toy-Q4_K_M.gguf"]),
        (":UD-Q4_K_M@main", ["toy-UD-Q4_K_M.gguf"]),
        ("@main:toy-Q4_K_M.gguf", ["toy-Q4_K_M.gguf"]),
        (":Q8_K_XL", [f"UD-Q8_K_XL/toy-UD-Q8_K_XL-0000{part}-of-00003.gguf" for part in (1, 2, 3)]),
    ],
)
def test_only_the_chosen_files_are_fetched_and_only_once(repository, choice, chosen):
    pulled = lockstep("pull", NAME + choice, **repository.variables)
    assert pulled.stdout.strip().endswith(chosen[0]), pulled.stderr
    assert cached_files(repository) == sorted(chosen + COMPANIONS)
    repository.requests.clear()
    facts = info(NAME + choice, **repository.variables).stdout
    assert ("with an MTP head" in facts, "pictures" in facts, repository.requests) == (True, True, [])


def test_info_reads_headers_alone(repository):
    address = f"https://huggingface.co/{NAME}/blob/main/toy-Q4_K_M.gguf"
    assert "with an MTP head" in info(address, **repository.variables).stdout
    assert (repository.downloads(), cached_files(repository)) == ([], [])


@pytest.mark.parametrize("choice", ["", ":Q3_K_S"])
@pytest.mark.parametrize(("flags", "verdict"), [((), "fits"), (("--parallel", 4096, "--drafts", 15), "does not fit")])
def test_with_no_choice_it_lists_them_and_says_which_fit(repository, choice, flags, verdict):
    for name in [name for name in repository.files if name.startswith(("toy-", "UD-")) and flags]:
        repository.files[name] = repository.files[name].replace(
            b"context_length\x0b\0\0\0\0\x80\0", b"context_length\x0b\0\0\0\0\0\xff"
        )
    result = info(NAME + choice, *flags, *(("--context", 255 << 16) if flags else ()), **repository.variables)
    *rows, error = result.stderr.splitlines()
    assert (result.returncode, f"{NAME}:CHOICE" in error, repository.downloads()) == (1, True, [])
    assert sorted(row.split(None, 3)[1:] for row in rows) == [
        ["MiB", label, verdict] for label in ("Q4_K_M", "UD-Q4_K_M", "UD-Q8_K_XL")
    ]


def test_a_lone_file_needs_no_choice(hub):
    hub.files = {"llama.gguf": converted(TOYS / "tiny-llama").file()}
    assert lockstep("pull", NAME, **hub.variables).returncode == 0
    hub.requests.clear()
    assert (info(NAME, **hub.variables).returncode, hub.requests) == (0, [])


def test_a_file_that_is_not_served_is_refused_before_its_download(hub):
    hub.files = {"a-Q4_0.gguf": converted(TOYS / "tiny-llama").only(bool, **{"tokenizer.ggml.pre": "tekken"}).file()}
    assert_refused(lockstep("pull", f"{NAME}:Q4_0", **hub.variables), "tekken")
    assert hub.downloads() == []


def test_each_is_listed_and_removed_alone(repository):
    for choice in ("Q4_K_M", "Q8_K_XL"):
        assert lockstep("pull", f"{NAME}:{choice}", **repository.variables).returncode == 0
    assert listed(repository) == {f"{NAME}:Q4_K_M": True, f"{NAME}:UD-Q8_K_XL": True}
    assert_refused(lockstep("rm", f"{NAME}:UD-Q4_K_M", "--yes", **repository.variables), "is not in")
    assert lockstep("rm", f"{NAME}:Q8_K_XL", "--yes", **repository.variables).returncode == 0
    assert listed(repository) == {f"{NAME}:Q4_K_M": True}
    assert len(list((repository.cache / "blobs").iterdir())) == 3
    assert info(f"{NAME}:Q4_K_M", HF_HOME=repository.variables["HF_HOME"]).returncode == 0
