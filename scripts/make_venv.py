"""Makes .venv, with the package's dependencies and those of one extra, where `import moekit` finds build/."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def main(extra: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"][extra]
    stamp = VENV / f"installed-{extra}.txt"
    if stamp.exists() and stamp.read_text().splitlines() == requirements:
        return
    if not (VENV / "bin/pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    # Installing the project itself would compile it a second time.
    subprocess.run([VENV / "bin/python", "-m", "pip", "install", *requirements], check=True)
    for packages in VENV.glob("lib/python*/site-packages"):
        (packages / "moekit-build.pth").write_text(os.path.relpath(ROOT / "build/python", packages) + "\n")
    stamp.write_text("\n".join(requirements) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
