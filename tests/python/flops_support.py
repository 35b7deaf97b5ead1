"""The real configs, and changed copies of them."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
CONFIGS = sorted(path.stem for path in (DATA / "configs").glob("*.json"))


def path_of(name):
    return DATA / "configs" / f"{name}.json"


def config_of(name, without=(), **changes):
    """`without` and `changes` apply to the text model."""
    config = json.loads(path_of(name).read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in without:
        del text[key]
    return config
