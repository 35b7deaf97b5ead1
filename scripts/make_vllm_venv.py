"""Makes an environment for the tests of the vLLM plugin: vLLM pins its own PyTorch and transformers."""

import re
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VLLM = "vllm==0.35.0"
# What the tests never reach: gigabytes of other GPU kernels, audio and video, and the server's protocols.
UNUSED = (
    *("flashinfer", "tilelang", "nvidia-", "quack", "tokenspeed", "humming", "nvtx"),
    *("PyNvVideo", "torchcodec", "torchaudio", "opencv", "instanttensor", "fastsafetensors"),
    *("opentelemetry", "anthropic", "mcp", "model-hosting"),
)
# vLLM imports uvloop, but asks for it only through an extra of FastAPI.
ADDED = ("uvloop", "hypothesis", "pytest")


def main(folder: Path) -> None:
    def install(*arguments: str | Path) -> None:
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *arguments], check=True)

    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install("--no-deps", VLLM)
    (vllm,) = distributions(
        name="vllm", path=[str(path) for path in folder.glob("lib/python*/site-packages")]
    )
    needed = [line for line in vllm.requires or () if not line.startswith(UNUSED) and "extra ==" not in line]
    install("--no-warn-conflicts", *(re.sub(r"\[\w+\]", "", line) for line in needed), *ADDED)
    # This gives the entry point without compiling again. The tests take the package itself from build/.
    install("--no-deps", "--force-reinstall", "--config-settings", "wheel.cmake=false", ROOT)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
