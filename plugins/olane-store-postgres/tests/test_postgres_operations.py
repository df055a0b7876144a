"""Forks, random kills and restores, on PostgreSQL."""

import pytest
from test_forks import *  # noqa: F403


@pytest.fixture
def store_url(url):
    return url
