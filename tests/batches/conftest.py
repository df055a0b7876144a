import pytest
from batches_support import three_turns

from billing_server import BillingServer
from olane.plugins.models.anthropic_batch import _sending, _turn


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(_sending, "UPLOAD_SECONDS", 1)
    monkeypatch.setattr(_sending, "MARGIN_SECONDS", 0.1)
    monkeypatch.setattr(_turn, "_SHORTEST_PAUSE_SECONDS", 0.01)
    with BillingServer(three_turns) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.refusals


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path / 'lanes.db'}"
