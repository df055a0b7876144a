import pytest
from victims import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "site") as site:
        yield site


@pytest.fixture
def store_url(tmp_path):
    """To test another store, import a module's tests beside a fixture of this name."""
    return f"sqlite:///{tmp_path}/lanes.db"
