"""Importing the fixture makes a test module's runs cheaper, where it checks only their numbers."""

import sys

import pytest

import headrace.api.run  # noqa: F401


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    """Runs draw no report, which is much of a tiny run's time. Slow tests draw one."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(sys.modules["headrace.api.run"], "write_report", lambda *_: None)
