import pytest

from tests.organiser.runs import found
from tests.support.hub import Hub


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def office(root, cache_dir):
    return found(root, cache_dir)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.attach(monkeypatch, tmp_path / "hub-home")
        yield hub
