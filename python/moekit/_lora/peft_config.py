"""Reads and writes PEFT's adapter_config.json."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from moekit._lora.sites import Site

FILE = "adapter_config.json"
_MAX_BYTES = 1 << 24
_MAX_VALUES = 500_000

# With any of these, the adapter is more than W + scale·B·A on the model's own W.
_OTHER_METHODS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication",
    "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config",
)  # fmt: skip
_STARTS_THAT_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        content = path.read_bytes()
        # Each value follows one of these marks.
        if sum(map(content.count, b",[{")) > _MAX_VALUES:
            raise ValueError(f"it has more than {_MAX_VALUES} values")
        try:
            self._settings = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
        if not isinstance(self._settings, dict):
            raise ValueError("it must hold a JSON object")
        if (kind := self._settings.get("peft_type")) != "LORA":
            raise ValueError(f"peft_type must be LORA, got {kind!r}")
        for key in _OTHER_METHODS:
            if self._settings.get(key):
                raise NotImplementedError(f"moekit has plain LoRA alone, but {key} is set")
        if (start := str(self._settings.get("init_lora_weights")).lower()).startswith(
            _STARTS_THAT_CHANGE_THE_MODEL
        ):
            raise NotImplementedError(
                f"init_lora_weights {start} changed the model's own weights; convert it with PEFT"
            )
        self._ranks = self._by_pattern("r", "rank_pattern")
        self._alphas = self._by_pattern("lora_alpha", "alpha_pattern")
        self._rslora = self._optional("use_rslora", bool)
        self.target_parameters = [str(name) for name in self._optional("target_parameters", list)]
        self._release = tuple(map(int, re.findall(r"\d+", self._optional("peft_version", str))[:3]))

    def rank(self, name: str) -> float:
        return _first_match(self._ranks, name)

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        return _first_match(self._alphas, name) / (math.sqrt(rank) if self._rslora else rank)

    def is_turned(self, site: Site) -> bool:
        """Whether PEFT took the experts' inputs for their outputs, which transposes its B·A."""
        return is_turned(site, self._release)

    def _optional(self, key: str, kind: type) -> Any:
        value = self._settings.get(key)
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{key} must be a {kind.__name__}, got {value!r}")
        return kind() if value is None else value

    def _by_pattern(self, key: str, patterns_key: str) -> list[tuple[re.Pattern[str], float]]:
        """The patterns' values, and then the general one."""
        entries: list[Any] = [(patterns_key, *entry) for entry in self._optional(patterns_key, dict).items()]
        entries.append((key, ".*", self._settings.get(key)))
        values = []
        for source, pattern, value in entries:
            if type(value) not in (int, float) or not abs(value) < 1e30 or (key == "r" and value < 1):
                raise ValueError(f"{source} must be a {'positive ' * (key == 'r')}number, got {value!r}")
            try:
                values.append((re.compile(rf"(.*\.)?({pattern})"), value))
            except re.error as error:
                raise ValueError(f"{source} has the bad pattern {pattern!r}: {error}") from None
        return values


def is_turned(site: Site, release: tuple[int, ...] = ()) -> bool:
    """For a release of PEFT, by default a current one."""
    # Llama 4's module does not say that it is transposed.
    declared = getattr(site.module, "is_transposed", False)
    outputs_first = not declared
    if release and release < (0, 19, 1):
        outputs_first = declared and release >= (0, 19)
    return bool(outputs_first == site.transposed)


def config_text(sites: list[Site], base_model: str | None) -> str:
    """For sites that have adapters."""
    ranks, alphas = {}, {}
    for site in sites:
        assert site.factors is not None
        ranks[site.name] = site.factors.rank
        alpha = site.factors.scale * site.factors.rank
        alphas[site.name] = round(alpha) if math.isclose(alpha, round(alpha)) else alpha
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "target_modules": [site.name for site in sites if site.parameter is None],
        "target_parameters": [site.name for site in sites if site.parameter is not None],
    }
    for key, patterns_key, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        settings[key] = usual = Counter(values.values()).most_common(1)[0][0]
        settings[patterns_key] = {re.escape(name): value for name, value in values.items() if value != usual}
    return json.dumps(settings, indent=2) + "\n"


def _first_match(values: list[tuple[re.Pattern[str], float]], name: str) -> float:
    return next(value for pattern, value in values if pattern.fullmatch(name))
