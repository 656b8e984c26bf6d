"""Runs the shipped contract suite on every built-in adapter."""

import sys

import pytest

from glideway.client.plugins import SCHEDULERS
from glideway.client.schedulers.testing import AccountingContract, Cluster
from tests.client.schedulers import standins


def test_every_adapter_is_under_contract():
    assert sorted(standins.NAMES) == sorted(SCHEDULERS.built_in)


class TestBuiltIn(AccountingContract):
    @pytest.fixture(params=standins.NAMES)
    def stand_in(self, request):
        if request.param == "htcondor" and sys.platform != "linux":
            pytest.skip("the bindings exist only for Linux")
        return standins.stand_in(request.param, Cluster())
