"""The entry point, and the setting that switches it on."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from vllm_support import start

LOADS_PLUGINS = """
import sys
from vllm.plugins import load_general_plugins

load_general_plugins()
print(sorted(name for name in sys.modules if "moekit" in name))
"""


@pytest.fixture
def register(monkeypatch):
    start()
    from vllm import envs

    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    return entry_points(group="vllm.general_plugins")["moekit"].load()


def test_vllm_finds_the_plugin_and_it_imports_nothing_while_off():
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_USE_MOEKIT"}
    result = subprocess.run(
        [sys.executable, "-c", LOADS_PLUGINS], env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines()[-1:] == ["['_moekit_vllm']"], result.stderr


def test_zero_is_off(register, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MOEKIT", "0")
    monkeypatch.setattr("moekit._vllm.hooks.install", pytest.fail)
    register()


def test_a_second_call_changes_nothing(register):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    hooked = RoutedExperts.__init__
    register()
    assert RoutedExperts.__init__ is hooked


def test_graphs_compiled_without_moekit_are_not_reused(register, monkeypatch):
    from vllm import envs

    on = envs.compile_factors()
    monkeypatch.setenv("VLLM_USE_MOEKIT", "0")
    register()
    assert {name for name, value in envs.compile_factors().items() if value != on[name]} == {
        "VLLM_USE_MOEKIT"
    }


def test_other_values_are_refused(register, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MOEKIT", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_MOEKIT must be 0 or 1, got 'yes'"):
        register()


@pytest.mark.parametrize("version", ["0.26.0", "0.350.0", "0.36.0rc1", "1.35.0"])
def test_other_releases_of_vllm_are_refused(version, register, monkeypatch):
    monkeypatch.setattr("_moekit_vllm.version", lambda _: version)
    with pytest.raises(NotImplementedError, match=f"moekit works with vLLM .*, but {version} is installed"):
        register()
