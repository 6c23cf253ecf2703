import sys
from unittest import mock

import pytest

from lightning_prof.cli import estimate


@pytest.fixture
def without_sandbox(monkeypatch):
    """The command's job runs in this process, which has torch loaded. tests/sandbox/ tests it in its own."""

    def call(job, *_):
        with (
            mock.patch.multiple(sys, argv=sys.argv, path=list(sys.path), stdout=sys.stderr),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setitem(sys.modules, "__main__", sys.modules["__main__"])
            return job()

    monkeypatch.setattr(estimate, "call_in_sandbox", call)
