import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root, to link network namespaces")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """A cache that the tests share, with the demo's pictures already prepared."""
    from dalle_collab.prepare import demo_dataset

    folder = tmp_path_factory.mktemp("cache")
    demo_dataset(folder)
    return folder
