import pytest

from olane.testing import TransportConformance


class TestNats(TransportConformance):
    @pytest.fixture
    def transport(self, server):
        return server.url
