import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
