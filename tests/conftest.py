import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each plan under a budget collects garbage, and would go through all that tests import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
