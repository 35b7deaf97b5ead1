import hypothesis
import pytest
import torch

import moekit

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    # The `device` fixture holds no state.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    try:
        moekit.route(torch.zeros(1, 1, device="cuda"), 1)
    except NotImplementedError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def one_thread():
    """A tiny model is thousands of tiny operations, each of which would wait for every thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def layers_run(monkeypatch):
    """Describes each layer that moekit's kernels are given, in order."""
    layers = []
    prepare = moekit._experts_operator.prepare

    def recording(*arguments):
        call, y = prepare(*arguments)
        layers.append(call.layer())
        return call, y

    monkeypatch.setattr(moekit._experts_operator, "prepare", recording)
    monkeypatch.setattr(moekit._core, "try_experts", lambda *_: None)
    return layers
