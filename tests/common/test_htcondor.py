"""The readers of ClassAd values, and the grouped queries."""

import sys
from unittest import mock

import pytest

if sys.platform != "linux":
    pytest.skip("the bindings exist only for Linux", allow_module_level=True)

from classad2 import ClassAd, ExprTree, Value
from htcondor2 import QueryOpt

from glideway.common.htcondor import queries
from glideway.common.htcondor.values import flag, literal, number, text, timestamp, value

JOB = {"MyType": "Job", "ClusterId": 7, "ProcId": 0, "JobStatus": 1}
GROUP = {"JobIds": "7.0 ... 7.4", "JobCount": 5}


@pytest.mark.parametrize("read", [literal, value])
def test_an_absent_value_differs_from_an_unreadable_one(read):
    ad = ClassAd(r'[Latin = "\351"]')
    assert read(ad, "Absent") is Value.Undefined
    assert read(ad, "Latin") is Value.Error


@pytest.mark.parametrize(
    "expression", ["undefined", "error", "-1", "1e300", 'real("NaN")', r'strcat("\351")', "{1}"]
)
def test_an_odd_value_is_no_number_text_or_flag(expression):
    ad = ClassAd(f"[A = {expression}]")
    assert (number(ad, "A", default=9), text(ad, "A"), flag(ad, "A")) == (9, "", False)


def test_numbers_are_rounded_up_and_times_have_a_lower_limit_than_amounts():
    ad = ClassAd("[Half = Large / 1e12; Large = 5e11; Yes = true]")
    assert [number(ad, name) for name in ("Half", "Large", "Yes")] == [1, 5 * 10**11, 0]
    assert timestamp(ad, "Large") == 0


def schedd(groups, jobs):
    """Like a real schedd, it tests the constraint on groups too."""

    def query(constraint, projection, opts=QueryOpt.Default, limit=None):
        ads = map(ClassAd, groups if opts == QueryOpt.GroupBy else jobs)
        return [ad for ad in ads if ExprTree(constraint).eval(ad) is True][:limit]

    return mock.Mock(query=query)


def test_groups_need_not_have_the_attributes_that_the_constraint_tests():
    [group] = queries.grouped_jobs(schedd([GROUP], [JOB]), "JobStatus == 1", [])
    assert (group.first_id, group.size) == ("7.0", 5)


def test_no_groups_means_no_jobs_only_if_no_job_matches():
    assert queries.grouped_jobs(schedd([], [JOB]), "JobStatus == 1", []) is None
    assert queries.grouped_jobs(schedd([], [JOB]), "JobStatus == 2", []) == []


@pytest.mark.parametrize(
    "groups", [[GROUP] * 3, [GROUP, GROUP | {"JobCount": "x"}], [GROUP, GROUP | {"JobIds": ""}]]
)
def test_too_many_groups_or_a_garbled_one_give_no_answer(monkeypatch, groups):
    monkeypatch.setattr(queries, "PAGE_ADS", 3)
    assert queries.grouped_jobs(schedd(groups, [JOB]), "true", []) is None
