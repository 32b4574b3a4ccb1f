"""`cmake --install`, the packages and a fresh clone each give a server that needs no checkout."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from served import BINARY, DENSE_TOY, ROOT, SUM, Server, chat_body, ids, program, run

BUILD = Path(BINARY).parent
C_LIBRARY = re.compile(r"lib(c|m|mvec|dl|rt|pthread|resolv)\.so|ld-linux")


def output(*arguments, **options):
    result = run([program(arguments[0]), *arguments[1:]], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def packaged(generator, pattern, folder):
    output("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder / "packages")
    (package,) = (folder / "packages").glob(pattern)
    return package


def libraries_of(binary):
    return [Path(path).resolve() for path in re.findall(r"=> (/\S+)", output("ldd", binary))]


def assert_complete(prefix, folder):
    binary = prefix / "bin/lockstep"
    assert not any(path.is_relative_to(ROOT) or path.is_relative_to(BUILD) for path in libraries_of(binary))
    for shell, name in (("bash", "lockstep"), ("zsh", "_lockstep"), ("fish", "lockstep.fish")):
        (script,) = prefix.glob(f"share/{shell}*/*/{name}")
        assert script.read_text() == run([binary, "completion", shell]).stdout
    assert (prefix / "lib/systemd/system/lockstep.service").is_file()
    assert os.access(prefix / "share/doc/lockstep/deploy/vllm-router.sh", os.X_OK)

    shutil.copytree(DENSE_TOY, folder / "toy")
    with Server("--context", 256, model="./toy", binary=binary, cwd=folder) as installed:
        assert installed.fetch("/")[0] == 200
        found = ids(installed.chat(SUM))
        assert installed.json("/v1/chat/completions", chat_body(SUM, regex="[a-c]", max_tokens=1))
    with Server("--context", 256, model=DENSE_TOY) as built:
        assert found == ids(built.chat(SUM))


def test_cmake_install(tmp_path):
    output("cmake", "--install", BUILD, "--prefix", tmp_path / "my prefix")
    assert_complete(tmp_path / "my prefix", tmp_path)


def test_the_tarball_brings_every_library_but_the_c_library(tmp_path):
    output("tar", "-xf", packaged("TGZ", "*.tar.gz", tmp_path), "-C", tmp_path)
    (prefix,) = tmp_path.glob("lockstep-*")
    for library in libraries_of(prefix / "bin/lockstep"):
        assert library.is_relative_to(prefix) != bool(C_LIBRARY.match(library.name))
    if shutil.which("dpkg-query"):
        notices = prefix / "share/doc/lockstep/notices"
        assert "Daniel Stenberg" in next(notices.glob("libcurl4*")).read_text()
        assert (notices / "common-licenses/LGPL-3").is_file()
    assert_complete(prefix, tmp_path)


def test_the_deb_depends_on_the_package_of_every_library_that_it_links(tmp_path):
    program("dpkg-shlibdeps")
    package = packaged("DEB", "*.deb", tmp_path)
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    assert list(tmp_path.glob("root/**/*.so*")) == []
    depends = {entry.split()[0] for entry in output("dpkg-deb", "--field", package, "Depends").split(",")}
    needed = re.findall(r"NEEDED +(\S+)", output("objdump", "-p", tmp_path / "root/usr/bin/lockstep"))
    assert needed
    for name in needed:
        assert depends & {line.split(":")[0] for line in output("dpkg", "--search", f"*/{name}").splitlines()}, name
    assert_complete(tmp_path / "root/usr", tmp_path)


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="builds the program again: set LOCKSTEP_FULL=1")
def test_a_clone_that_is_gone_after_installing(tmp_path):
    clone = tmp_path / "clone"
    output("git", "clone", "--depth", "1", ROOT.as_uri(), clone)
    variables = {"LOCKSTEP_BUILD": str(clone / "build"), "CCACHE_BASEDIR": str(clone)}
    output("bash", clone / "tools/package.sh", "-DLOCKSTEP_CUDA=OFF", variables=variables, timeout=7200)
    assert len([*clone.glob("build/packages/*.deb"), *clone.glob("build/packages/*.tar.gz")]) == 2
    output("cmake", "--install", clone / "build", "--prefix", tmp_path / "prefix")
    shutil.rmtree(clone)
    assert_complete(tmp_path / "prefix", tmp_path)


def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "deploy/lockstep.service").read_text()
    (tmp_path / "lockstep.service").write_text(unit.replace("ExecStart=lockstep ", f'ExecStart="{BINARY}" '))
    result = run([program("systemd-analyze"), "verify", tmp_path / "lockstep.service"])
    assert result.returncode == 0, result.stderr
    assert "lockstep.service" not in result.stderr


def test_the_shipped_command_lines_parse():
    settings = dict(word.split("=") for word in shlex.split((ROOT / "deploy/lockstep.env").read_text(), comments=True))
    entry = yaml.safe_load((ROOT / "deploy/Dockerfile").read_text().split("ENTRYPOINT")[1])
    _, replicas, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = replicas["spec"]["template"]["spec"]["containers"]
    for words in (
        ["serve", settings["LOCKSTEP_MODEL"], *settings["LOCKSTEP_FLAGS"].split()],
        entry[entry.index("lockstep") + 1 :] + container["args"],
    ):
        assert run([BINARY, *words, "--stop-here"]).stderr.startswith("error: lockstep serve has no flag --stop-here.")
