import pytest
from victims import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "site") as site:
        yield site
