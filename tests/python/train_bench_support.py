"""Runs the training benchmark in this process, which has imported transformers already."""

import json
from pathlib import Path

from moekit.train_bench._cli import main

FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def results(capsys, *arguments, code=0):
    actual = main([*map(str, arguments), "--json", "-"])
    output = capsys.readouterr()
    assert actual == code, output.err
    return json.loads(output.out)


def row_of(capsys, *arguments):
    return results(capsys, *arguments)["results"][0]


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def recipe_with(folder, name, more="", replacing=("", "")):
    """A changed copy of a shipped recipe."""
    text = (FOLDER / f"{name}.yaml").read_text()
    assert replacing[0] in text
    path = folder / "recipe.yaml"
    path.write_text(f"{text.replace(*replacing)}{more}\n")
    return path
