import pytest


@pytest.fixture
def store_url(tmp_path):
    """To test another store, import a module's tests beside a fixture of this name."""
    return f"sqlite:///{tmp_path}/lanes.db"
