"""The config of the text model that a run trains."""

import json
from dataclasses import dataclass
from pathlib import Path

import moekit
from moekit.train_bench import _cut

TINY_EXPERTS = 16
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class TextConfig:
    fields: _cut.Config
    layers: list[_cut.Layer]
    notes: list[str]

    @property
    def experts(self) -> int:
        return _cut.experts_of(self.fields)

    @property
    def top_k(self) -> int:
        return _cut.top_k_of(self.fields)

    def has(self, *kinds: str) -> bool:
        return any(kind in layer for layer in self.layers for kind in kinds)


def read_text_config(path: Path, layers: int | None, experts: int | None, tiny: bool) -> TextConfig:
    # This checks the file, within the limits of every config.
    counts = moekit.flops(path)
    kinds = [tuple(layer) for layer in counts["layers"]]
    root = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    fields = root.get("text_config") or root
    if root.get("tie_word_embeddings") is not None:
        fields["tie_word_embeddings"] = root["tie_word_embeddings"]
    fields.pop("quantization_config", None)

    notes = list(counts["notes"])
    if tiny:
        _cut.make_tiny(fields)
        layers = layers or len(_cut.fewest_layers(kinds))
        experts = experts or min(TINY_EXPERTS, _cut.experts_of(fields)) or None
    # This also drops the multi-token prediction layers, which transformers does not run.
    indices = _cut.choose_layers(kinds, layers or len(kinds))
    _cut.keep_layers(fields, kinds, indices)
    fields |= {key: 0 for key in _MTP_KEYS if key in fields}
    if len(indices) < len(kinds):
        notes.append(f"Of the {len(kinds)} layers, these are kept: {', '.join(map(str, indices))}.")
    if experts is not None:
        notes += _cut.keep_experts(fields, experts)

    kept = [kinds[index] for index in indices]
    if [tuple(layer) for layer in moekit.flops(fields)["layers"]] != kept:
        raise NotImplementedError(f"{path}: this config cannot express the layers {indices} on their own")
    return TextConfig(fields, kept, notes)
