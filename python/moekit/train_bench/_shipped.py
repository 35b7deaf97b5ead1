"""Finds recipes and configs, on disk or among those of the package. Nothing is downloaded."""

from pathlib import Path

from moekit.train_bench._recipe import Recipe

FOLDER = Path(__file__).with_name("recipes")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def find_recipe(name: str) -> Path:
    if Path(name).exists():
        return Path(name)
    if name.removesuffix(".yaml") in recipe_names():
        return FOLDER / f"{name.removesuffix('.yaml')}.yaml"
    raise ValueError(f"'{name}' is neither a file nor a shipped recipe; --list names those")


def find_config(recipe: Recipe, given: Path | None) -> Path:
    """A config.json, or a folder that holds one."""
    if given is not None:
        return given
    if not recipe.model:
        raise ValueError(
            f"{recipe.path}: 'model.config.pretrained_model_name_or_path' is missing, and so is --config"
        )
    for path in (Path(recipe.model), recipe.path.parent / recipe.model):
        if path.exists():
            return path
    for path in FOLDER.glob("configs/*.json"):
        if path.stem.lower() == recipe.model.replace("/", "--").lower():
            return path
    raise ValueError(
        f"{recipe.path}: moekit has no config of '{recipe.model}': give its config.json with --config"
    )
