import pytest
from olane_store_postgres.store import PostgresStore

from olane.testing import StoreConformance


class TestPostgres(StoreConformance):
    @pytest.fixture
    def connect(self, url):
        return lambda: PostgresStore(url)
