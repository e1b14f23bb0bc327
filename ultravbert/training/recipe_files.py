"""Recipes from YAML files and ``key=value`` overrides."""

import difflib
import os
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from .recipe import Recipe

SHIPPED = {file.stem: file for file in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def load_recipe(name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> list[Recipe]:
    """The stages of a YAML file or of a shipped recipe. An override such as ``rates.adapters=2e-4`` applies to all."""
    path = Path(name) if Path(name).is_file() else SHIPPED.get(str(name).removesuffix(".yaml"))
    if path is None:
        raise FileNotFoundError(f"There is no recipe {name}: give a YAML file, or one of {', '.join(SHIPPED)}.")
    shared = _parse(path.read_bytes(), str(name))
    if not isinstance(shared, dict):
        raise ValueError(f"{name} is not a recipe: it must map keys to values.")
    stages = shared.pop("stages", None) or [{}]
    if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise ValueError(f"{name}: stages must be a list, each entry with the keys that differ in that stage.")

    overrides, recipes = list(overrides), []
    for stage in stages:
        settings = _merged(shared, stage)
        for override in overrides:
            _override(settings, override)
        try:
            recipes.append(Recipe.model_validate(settings))
        except ValidationError as error:
            raise ValueError(f"{name}: {_explain(error)}.") from error
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise ValueError(f"{name}: every stage needs a name of its own.")
    return recipes


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if nested else deepcopy(value)
    return merged


def _override(settings: Any, override: str) -> None:
    path, equals, text = override.partition("=")
    if not equals:
        raise ValueError(f"An override is key=value; got {override!r}.")
    # Scalars stay text for the recipe's types to read, so that a folder named 2024 or "no" is still a folder.
    value = _parse(text, override) if text == "null" or text.startswith(("[", "{")) else text
    *parents, last = path.split(".")
    try:
        for key in parents:
            if isinstance(settings, dict) and settings.get(key) is None:
                settings[key] = {}
            settings = settings[int(key) if isinstance(settings, list) else key]
        settings[int(last) if isinstance(settings, list) else last] = value
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"The recipe has no {path} to set.") from error


def _explain(error: ValidationError) -> str:
    # A misspelt key also makes the right one missing, so it is reported first.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        schema = Recipe.model_json_schema()
        keys = _keys(schema, schema["$defs"], fault["loc"])
        elsewhere = [key for key in keys if key.endswith(f".{fault['loc'][-1]}")]
        [nearest] = difflib.get_close_matches(where, elsewhere or keys, n=1, cutoff=0)
        return f"there is no key {where}; the nearest is {nearest}"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{where}: {message[0].lower()}{message[1:]}" if where else message


def _keys(schema: dict[str, Any], definitions: dict[str, Any], given: tuple[Any, ...], prefix: str = "") -> list[str]:
    """Every dotted key under ``schema``. Lists and named entries are entered only along the ``given`` path."""
    if "$ref" in schema:
        return _keys(definitions[schema["$ref"].rpartition("/")[2]], definitions, given, prefix)
    keys = [key for option in schema.get("anyOf", []) for key in _keys(option, definitions, given, prefix)]
    entry = schema.get("items") or schema.get("additionalProperties")
    if isinstance(entry, dict) and given:
        keys += _keys(entry, definitions, given[1:], f"{prefix}{given[0]}.")
    for name, field in schema.get("properties", {}).items():
        rest = given[1:] if given[:1] == (name,) else ()
        keys += [prefix + name, *_keys(field, definitions, rest, f"{prefix}{name}.")]
    return keys
