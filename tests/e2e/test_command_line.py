"""--version, --help and shell completion, for whatever subcommands the program has."""

import os
import pty
import re
import select
import shlex
import subprocess
import termios

import pytest
from served import BINARY, PATIENCE_SECONDS, ROOT, program, run


@pytest.fixture(scope="module")
def helps():
    listing = run([BINARY, "--help"]).stdout.split("Subcommands:")[1]
    names = re.findall(r"^  ([a-z]+) ", listing, re.MULTILINE)
    assert {"serve", "completion"} <= set(names)
    return {name: run([BINARY, name, "--help"]).stdout for name in names}


def test_the_version_is_the_projects():
    version = re.search(r"project\(lockstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert run([BINARY, "--version"]).stdout == f"lockstep {version}\n"


def test_every_subcommand_has_examples_that_parse(helps):
    for name, text in helps.items():
        examples = [line for line in text.partition("Examples:\n")[2].splitlines() if line]
        assert examples, f"{name} has no example"
        for example in examples:
            words = shlex.split(re.split(r" [<>|] ", example[example.index("lockstep ") :])[0])
            assert words[:2] == ["lockstep", name]
            # Words too many are reported after every other fault, and nothing is run.
            own = words[1 : words.index("--")] if "--" in words else words[1:]
            assert "not expected" in run([BINARY, *own, "one", "word", "too", "many"]).stderr, example


def in_bash(script, lines, folder):
    settings = ("show-all-if-ambiguous on", "page-completions off", "completion-query-items 0")
    start = "".join(f"bind 'set {setting}'; " for setting in settings) + f"source {script}"
    return through_terminal([program("bash"), "--norc", "-i"], start, lines, folder)


def in_zsh(script, lines, folder):
    start = f"LISTMAX=9999; fpath=({script.parent} $fpath); autoload compinit; compinit -u -D; bindkey -e"
    return through_terminal([program("zsh"), "-f", "-i"], start, lines, folder)


def in_fish(script, lines, folder):
    shell = [program("fish"), "--no-config", "-c"]
    return [run([*shell, f"source {script}; complete -C {shlex.quote(line)}"], cwd=folder).stdout for line in lines]


def through_terminal(shell, start, lines, folder):
    """What the shell shows for a Tab at the end of each line."""
    ours, theirs = pty.openpty()
    # Ctrl-U is for the shell's editor, even when it is typed ahead.
    modes = termios.tcgetattr(theirs)
    modes[-1][termios.VKILL] = 0
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb", "COLUMNS": "200", "LINES": "500"}
    process = subprocess.Popen(
        shell, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=variables, start_new_session=True
    )

    def type_in(keys):
        os.write(ours, f"{keys}echo end$((6*7))\n".encode())
        shown = b""
        while b"end42" not in shown:
            assert select.select([ours], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(ours, 65536)
        return shown.decode()

    try:
        type_in(f"{start}; ")
        return [type_in(f"{line}\t\x15") for line in lines]
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(("shell", "complete"), [("bash", in_bash), ("zsh", in_zsh), ("fish", in_fish)])
def test_a_shell_completes_every_subcommand_and_option(helps, tmp_path, shell, complete):
    script = tmp_path / "functions/_lockstep"
    script.parent.mkdir()
    script.write_text(run([BINARY, "completion", shell]).stdout)
    (tmp_path / "my-model").mkdir()
    expected = {
        "lockstep ": list(helps),
        "lockstep serve --backend c": ["cpu", "cuda"],
        "lockstep serve --log-format=j": ["json"],
        "lockstep serve my-": ["my-model"],
        "lockstep serve --api-key-file my-": ["my-model"],
        "lockstep completion z": ["zsh"],
    }
    for name, text in helps.items():
        expected[f"lockstep {name} --"] = re.findall(r"^  (?:-h,)?(--[a-z-]+)", text, re.MULTILINE)
    for (line, words), shown in zip(expected.items(), complete(script, expected, tmp_path), strict=True):
        assert words
        assert [word for word in words if word not in shown] == [], f"{line}\n{shown}"
