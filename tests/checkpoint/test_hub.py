import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint_files import TOYS, assert_refused, info, lockstep, read_tensors
from mock_hub import NAME

TOY = TOYS / "tiny-llama"
WEIGHTS = "model.safetensors"


def pull(hub, name=NAME, **variables):
    return lockstep("pull", name, **(hub.variables | variables))


def assert_pulled(hub, result):
    assert result.returncode == 0, result.stderr
    assert (hub.cache / "refs" / hub.branch).read_text() == hub.commit
    for name, data in hub.files.items():
        assert (hub.cache / "snapshots" / hub.commit / name).read_bytes() == data
    assert not list(hub.cache.rglob("*.incomplete"))


def leave_part(hub, data):
    (hub.cache / "blobs").mkdir(parents=True)
    (hub.cache / "blobs" / f"{hashlib.sha256(hub.files[WEIGHTS]).hexdigest()}.incomplete").write_bytes(data)


def test_a_model_is_fetched_once_and_listed(hub):
    assert_pulled(hub, lockstep("bench", NAME, "--backend", "cpu", "--context", 8, "--rows", 1, **hub.variables))
    hub.requests.clear()
    assert info(NAME, **hub.variables).returncode == 0
    assert hub.requests == []
    assert lockstep("models", **hub.variables).stdout.split()[2:] == [NAME]
    (hub.cache / "snapshots" / hub.commit / WEIGHTS).unlink()
    assert "files missing" in lockstep("models", **hub.variables).stdout


def test_shards_in_a_subfolder_at_a_revision_with_a_slash(hub):
    shard = "tensors/part #1.safetensors"
    hub.files[shard] = hub.files.pop(WEIGHTS)
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps(
        {"weight_map": dict.fromkeys(read_tensors(TOY / WEIGHTS), shard)}
    ).encode()
    hub.branch = "refs/pr/7"
    assert_pulled(hub, pull(hub, f"{NAME}@refs/pr/7"))


def test_named_templates_and_older_settings_are_fetched(hub):
    hub.files |= {"additional_chat_templates/tool_use.jinja": b"{{ tools }}", "special_tokens_map.json": b"{}"}
    assert_pulled(hub, pull(hub))


def test_a_renamed_model_is_followed(hub):
    assert info("owner/old-name", **hub.variables).returncode == 0


def test_only_pull_moves_to_a_newer_commit_and_it_keeps_what_is_unchanged(hub):
    assert_pulled(hub, pull(hub))
    hub.commit = "b" * 40
    hub.files["config.json"] += b"\n"
    assert info(NAME, **hub.variables).returncode == 0
    assert (hub.cache / "refs" / "main").read_text() == "a" * 40
    assert_pulled(hub, pull(hub))
    assert hub.downloads() == [None]


def test_offline_uses_the_cache_and_asks_nothing(hub):
    assert_refused(pull(hub, HF_HUB_OFFLINE=1), "HF_HUB_OFFLINE")
    assert hub.requests == []
    assert_pulled(hub, pull(hub))
    hub.requests.clear()
    assert_pulled(hub, pull(hub, HF_HUB_OFFLINE="True"))
    assert hub.requests == []


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    hub.token = "hf_example"
    assert_refused(pull(hub), "401", "HF_TOKEN")
    assert_pulled(hub, pull(hub, HF_TOKEN=hub.token))
    assert {request["headers"]["Authorization"] for request in hub.requests if request["store"]} == {None}
    (tmp_path / "token").write_text(hub.token + "\n")
    assert_pulled(hub, pull(hub))


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_goes_on(hub, takes_ranges):
    hub.cuts, hub.takes_ranges = [1000], takes_ranges
    assert_pulled(hub, pull(hub))
    assert hub.downloads() == [None, "bytes=1000-"]


def test_an_earlier_part_is_resumed(hub):
    leave_part(hub, hub.files[WEIGHTS][:5000])
    assert_pulled(hub, pull(hub))
    assert hub.downloads() == ["bytes=5000-"]


@pytest.mark.parametrize("size", [5000, 5_000_000])
def test_a_damaged_part_is_fetched_again(hub, size):
    leave_part(hub, bytes(size))
    assert_pulled(hub, pull(hub))


def test_a_busy_hub_is_asked_again(hub):
    hub.statuses = [503]
    assert_pulled(hub, pull(hub))


@pytest.mark.parametrize("spoiled", [WEIGHTS, "config.json"])
def test_a_file_that_fails_its_hash_is_not_kept(hub, spoiled):
    hub.spoil = lambda name, data: data[:-1] + bytes([data[-1] ^ 1]) if name == spoiled else data
    assert_refused(pull(hub), spoiled, "hash")
    assert not (hub.cache / "snapshots" / hub.commit / spoiled).exists()
    assert not (hub.cache / "refs").exists()


def test_disk_space_is_checked_first(hub):
    hub.announced_size = 2**60
    assert_refused(pull(hub), "disk space")
    assert hub.downloads() == []


def test_what_the_hub_lacks_is_named(hub):
    assert_refused(pull(hub, "owner/other"), "owner/other", "no such model")
    assert_refused(pull(hub, f"{NAME}@v2"), "v2")
    del hub.files[WEIGHTS]
    assert_refused(pull(hub), WEIGHTS)


def test_an_unserved_format_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"quantization_config": {"quant_method": "exl2"}}'
    assert_refused(pull(hub), "exl2")
    assert hub.downloads() == []


def test_no_answer_can_name_a_path_outside_the_cache(hub):
    hub.etag = '"../../escaped"'
    assert_refused(pull(hub), "ETag")
    hub.files[f"{WEIGHTS}.index.json"] = b'{"weight_map": {"x": "../escaped.safetensors"}}'
    assert_refused(pull(hub), "inside")
    hub.commit = "../escaped"
    assert_refused(pull(hub), "commit")


def test_pulls_at_the_same_time_download_once(hub):
    hub.cuts = [1000]  # the first then waits to retry, and holds the lock meanwhile
    with ThreadPoolExecutor() as pool:
        for result in list(pool.map(lambda _: pull(hub), range(3))):
            assert_pulled(hub, result)
    assert hub.downloads() == [None, "bytes=1000-"]


def download_with_the_library(hub, **variables):
    pytest.importorskip("huggingface_hub")
    script = f"import huggingface_hub as h\nfor name in {list(hub.files)}: h.hf_hub_download('{NAME}', name)"
    environment = {"PATH": os.environ["PATH"], "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment | hub.variables | variables, check=True)


def test_huggingface_hub_reads_our_cache(hub):
    assert_pulled(hub, pull(hub))
    download_with_the_library(hub, HF_HUB_OFFLINE="1")


def test_we_read_the_cache_of_huggingface_hub(hub):
    download_with_the_library(hub)
    hub.requests.clear()
    assert_pulled(hub, info(NAME, **hub.variables))
    assert all(request["method"] == "HEAD" for request in hub.requests)
