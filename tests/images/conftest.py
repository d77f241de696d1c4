import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Give each test an empty feature and archive cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ELMTORCH_CACHE", str(directory))
    return directory
