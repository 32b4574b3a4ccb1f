import hashlib
import json
import subprocess

from served import STORY, TOY, chat_body, command, environment, ids, run, wait_until


def line(custom_id, body, url="/v1/chat/completions"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def stories(count):
    return [line(f"story-{i}", chat_body(STORY, temperature=1, max_tokens=40)) for i in range(count)]


def batch(folder, *flags, output="out.jsonl"):
    return command("batch", TOY, "--context", 512, *flags, folder / "in.jsonl", folder / output)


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
    (mended,) = records(tmp_path / "out.jsonl")[len(written) :]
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
