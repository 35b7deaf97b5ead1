"""Checks what an installed wheel holds and loads. It needs no pytest, so that the environment stays bare."""

import os
import re
import signal
import subprocess
import sys
from importlib.metadata import entry_points, version
from pathlib import Path

import moekit

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(moekit.__file__).resolve().parent
# Those of the C and C++ runtimes, which every Linux system has.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+))\.so")


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


def command(*arguments, **options):
    return subprocess.run(["moekit", *arguments], text=True, **{"stdout": subprocess.PIPE, **options})


def check_files():
    assert not PACKAGE.is_relative_to(ROOT)
    assert moekit.__version__ == version("moekit")
    assert (
        {Path("py.typed"), Path("_core.pyi")} <= files_under(ROOT / "python/moekit") <= files_under(PACKAGE)
    )
    assert files_under(ROOT / "recipes") == files_under(PACKAGE / "train_bench/recipes")


def check_presets_and_tables():
    assert {path.stem for path in ROOT.glob("presets/*.json")} <= set(command("models").stdout.split())
    shipped = command("tables", "check").stdout
    assert "H100" in shipped
    assert shipped == command("tables", "check", ROOT / "tables").stdout


def check_the_kernels_are_held_once():
    library = (PACKAGE / "_native/libmoekit.so").stat().st_size
    for user in (PACKAGE / "_native/moekit", *PACKAGE.glob("_core.*.so")):
        assert user.stat().st_size < library / 2, user


def check_the_program_needs_only_the_environment():
    # The loader then lists the libraries, and does not run the program.
    listing = subprocess.check_output(
        [PACKAGE / "_native/moekit"], env={"LD_TRACE_LOADED_OBJECTS": "1"}, text=True
    )
    libraries = dict(re.findall(r"(\S+) => (\S+)", listing))
    assert "libmoekit.so" in libraries
    # A path that starts in the package came from its own search list, as `_native/../../torch/lib` does.
    for name, path in libraries.items():
        assert SYSTEM_LIBRARY.match(name) or Path(path).is_relative_to(PACKAGE), (name, path)


def check_the_binding_shares_openmp_with_pytorch():
    loaded = {Path(path) for path in re.findall(r" (/.*)", Path("/proc/self/maps").read_text())}
    openmp = [path for path in loaded if re.match("lib[gi]?omp", path.name)]
    assert [path.parent for path in openmp] == [(PACKAGE.parent / "torch/lib").resolve()]
    assert set(PACKAGE.glob("_native/lib*")) <= loaded


def check_the_command_ends_as_the_program_does():
    assert command("bench", "--model", "no_such_model", stderr=subprocess.DEVNULL).returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    direct = subprocess.run([PACKAGE / "_native/moekit", "models"], stdout=writer)
    assert command("models", stdout=writer).returncode == direct.returncode == -signal.SIGPIPE


def check_a_missing_extra_is_named():
    arguments = [sys.executable, "-m", "moekit.train_bench", "glm-4.7-flash", "--dry-run"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 2
    assert "'transformers'; moekit's `train` extra" in result.stderr


def check_vllm_would_find_the_plugin():
    assert callable(entry_points(group="vllm.general_plugins")["moekit"].load())


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(f"passed: {name}")
