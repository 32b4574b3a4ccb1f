import hashlib
import json
import shutil
import subprocess

import pytest
from served import DENSE_TOY, ROOT, STORY, SUM, TOY, chat_body, command, environment, ids, run, wait_until


def line(custom_id, body, url="/v1/chat/completions"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def stories(count):
    return [line(f"story-{i}", chat_body(STORY, temperature=1, max_tokens=40)) for i in range(count)]


def batch(folder, *flags, output="out.jsonl", model=TOY):
    context = () if "--context" in flags else ("--context", 512)
    return command("batch", model, *context, *flags, folder / "in.jsonl", folder / output)


def records(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def replies(path):
    return sorted((record["custom_id"], ids(record["response"]["body"])) for record in records(path))


def test_good_and_bad_lines_each_get_a_record(server, tmp_path):
    lines = [
        *stories(2),
        "",
        "not json",
        stories(1)[0],
        line("hot", chat_body("a", temperature=-1)),
        line("streamed", chat_body("a", stream=True)),
        line("nowhere", {}, "/v1/embeddings"),
        line("raw", {"prompt": "Once", "max_tokens": 3, "seed": 7}, "/v1/completions"),
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    assert run(batch(tmp_path)).returncode == 0
    written = records(tmp_path / "out.jsonl")
    errors = {record["error"]["line"]: record["error"]["message"] for record in written if record["error"]}
    causes = {4: "JSON", 5: "custom_id", 6: "temperature", 7: "stream", 8: "/v1/embeddings"}
    assert errors.keys() == causes.keys()
    assert all(causes[number] in errors[number] for number in causes)

    good = {record["custom_id"]: record["response"]["body"] for record in written if not record["error"]}
    assert (sorted(good), good["raw"]["tensorfold"]["seed"]) == (["raw", "story-0", "story-1"], 7)
    seed = int(hashlib.sha256(b"story-1").hexdigest()[:16], 16) >> 1
    assert ids(good["story-1"]) == ids(server.chat(STORY, temperature=1, max_tokens=40, seed=seed))

    assert run(batch(tmp_path)).returncode == 0
    assert records(tmp_path / "out.jsonl") == written
    lines[5] = line("hot", chat_body("a", max_tokens=1))
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run(batch(tmp_path))
    *others, mended = records(tmp_path / "out.jsonl")
    assert others == [record for record in written if record["custom_id"] != "hot"]
    assert (mended["custom_id"], mended["error"]) == ("hot", None)


def test_a_killed_run_goes_on_and_gives_the_same_replies(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(stories(16)))
    output = tmp_path / "out.jsonl"
    with subprocess.Popen(batch(tmp_path, "--parallel", 1), env=environment()) as process:
        try:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 2)
        finally:
            process.kill()
    # As if the kill had come in the middle of the second record.
    first, second, *_ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:100])

    assert "1 done before" in run(batch(tmp_path)).stderr
    assert output.read_bytes().startswith(first)
    run(batch(tmp_path, output="whole.jsonl"))
    assert replies(output) == replies(tmp_path / "whole.jsonl")
    assert len(replies(output)) == 16


def test_a_file_that_is_not_an_output_is_left_alone(tmp_path):
    assert "in.jsonl" in run(batch(tmp_path)).stderr
    (tmp_path / "in.jsonl").write_text(stories(1)[0])
    (tmp_path / "notes.txt").write_text("my notes")
    for name in ("notes.txt", "in.jsonl"):
        before = (tmp_path / name).read_text()
        result = run(batch(tmp_path, output=name))
        assert (result.returncode, name in result.stderr, (tmp_path / name).read_text()) == (1, True, before)


def by_id(path):
    found = {record["custom_id"]: record for record in records(path)}
    assert len(found) == len(records(path))
    return found


def refused(folder, *flags, **options):
    """The error of a run that must leave the output as it was."""
    before = (folder / "out.jsonl").read_bytes()
    result = run(batch(folder, *flags, **options))
    assert (result.returncode, (folder / "out.jsonl").read_bytes()) == (1, before), result.stderr
    return result.stderr


def test_a_stale_reply_stops_the_run_until_it_is_redone(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    own, default = line("own", chat_body(STORY, max_tokens=5)), line("default", chat_body(STORY, max_tokens=None))
    source.write_text(f"{own}\n{default}")
    assert run(batch(tmp_path, "--max-tokens", 4), {"LOCKSTEP_API_KEY": "sesame"}).returncode == 0
    first = by_id(output)

    assert "--max-tokens was 4, and is now 6. Add --redo" in refused(tmp_path, "--max-tokens", 6)
    assert "the model was flash-next" in refused(tmp_path, "--max-tokens", 4, model=DENSE_TOY)
    source.write_text(f"{own.replace('Ada', 'Bo')}\n{default}")
    assert 'custom_id "own" on line 1, the line' in refused(tmp_path, "--max-tokens", 4)
    source.write_text(default)
    assert "name another output" in refused(tmp_path, "--redo", model=DENSE_TOY)

    # Neither the place of a line nor its spacing is a change.
    source.write_text(default + "\n" + json.dumps(json.loads(own), separators=(",", ":")))
    output.chmod(0o640)
    assert "1 done before, 1 done now" in run(batch(tmp_path, "--max-tokens", 6, "--redo")).stderr
    assert by_id(output)["own"] == first["own"]
    assert len(ids(by_id(output)["default"]["response"]["body"])) == 6
    assert (output.stat().st_mode & 0o777, len(list(tmp_path.iterdir()))) == (0o640, 2)


def test_lines_that_lacked_room_are_tried_again(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(stories(2)))
    for _ in range(2):
        result = run(batch(tmp_path, "--context", 16))
        assert (result.returncode, "2 records (2 with an error)" in result.stderr) == (1, True)
    source.write_text(
        "\n".join([*stories(2), line("cut", {"prompt": [5] * 12, "ignore_eos": True}, "/v1/completions")])
    )
    assert run(batch(tmp_path, "--context", 16)).returncode == 0
    assert "3 records (0 with an error)" in run(batch(tmp_path, "--context", 64)).stderr
    assert by_id(output)["cut"]["response"]["body"]["usage"]["total_tokens"] == 64


def test_standard_input_and_output(tmp_path):
    lines = [line("sum", chat_body(SUM)), line("latin", chat_body("caf?")).replace("?", "\xe9")]
    words = command("batch", TOY, "--context", 512, "-", "-")
    result = run(words, input="\n".join(lines).encode("cp1252"), text=False, cwd=tmp_path)
    written = {record["custom_id"]: record["response"] for record in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, written["sum"]["status_code"], written["latin"]["status_code"]) == (0, 200, 400)
    assert "not UTF-8" in written["latin"]["body"]["error"]["message"]
    assert not list(tmp_path.iterdir())
    assert b"standard input is not UTF-8" in run(words, input=lines[0].encode("utf-16"), text=False).stderr


@pytest.fixture
def released(tmp_path):
    """What release 0.1.0 wrote with `--max-tokens 12`, before the input's last line was added."""
    return shutil.copytree(ROOT / "tests/e2e/batch-0.1", tmp_path / "batch")


def test_an_output_of_the_first_release_resumes(released):
    before = (released / "out.jsonl").read_bytes()
    for done in (3, 4):
        result = run(batch(released, "--max-tokens", 12))
        assert (result.returncode, f"{done} done before" in result.stderr) == (0, True), result.stderr
    assert (released / "out.jsonl").read_bytes().startswith(before)
    assert by_id(released / "out.jsonl")["added"]["error"] is None


def test_an_output_of_the_first_release_can_be_stale(released):
    assert "longer than --max-tokens 8" in refused(released, "--max-tokens", 8)
    assert "cut by a lower --max-tokens" in refused(released)
    assert "the model was flash-next" in refused(released, "--max-tokens", 12, model=DENSE_TOY)
    same_name = shutil.copytree(TOY, released / "flash-next")
    (same_name / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "gave other replies" in refused(released, "--max-tokens", 12, model=same_name)
    (released / "in.jsonl").write_text((released / "in.jsonl").read_text().replace("12 + 7", "12 + 8"))
    assert '"sum"' in refused(released, "--max-tokens", 12)
