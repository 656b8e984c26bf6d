import asyncio
import random

import htcondor2  # noqa: F401
import pytest
from classad2 import ClassAd, ExprTree
from hypothesis import given
from hypothesis import strategies as st

from glideway.common.htcondor.expressions import all_of, asked_of_target, clauses, references
from glideway.server.matching.matcher import Matcher
from glideway.server.matching.process import MatcherProcess


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a", ["a"]),
        ("((a) && (b && (c || d))) && e =?= 1", ["a", "b", "c || d", "e =?= 1"]),
        ("a && b || c", ["a && b || c"]),
        ("a && b ? c : d", ["a && b ? c : d"]),
        ("!(a && b) && f(c && d) && {e && f}[0]", ["!(a && b)", "f(c && d)", "{e && f}[0]"]),
        ("(a) + (b)", ["(a) + (b)"]),
        ("-(a && b)", ["-(a && b)"]),
        (r'x == "\" && (" && ' + "'a && b'", [r'x == "\" && ("', "'a && b'"]),
        ("(" * 9000 + "a" + ")" * 9000, ["a"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_clauses(text, parts):
    assert list(clauses(text)) == parts


@given(st.text("a1 ()[]{}&|?=\"'\\.", max_size=30))
def test_any_text_has_clauses_and_references(text):
    assert all(part in text for part in clauses(text))
    assert all(name in text for _, name in references(text))


def test_references():
    text = 'MY.A + target . B + C + f(D) + "E" + [F = G] + 1e5 + (H =?= undefined) + (I == true)'
    assert references(text) == {("my", "a"), ("target", "b"), *(("", name) for name in "cdghi")}
    assert asked_of_target([{"x": text, "c": "1"}]) == set("bdghi")


def random_expression(chance, depth):
    if not depth:
        name = chance.choice(["", "MY.", "TARGET."]) + chance.choice("abcd")
        return chance.choice([name, name, name, "0", "1", "2", "true", '"s"', "undefined"])
    form = chance.choice(
        ["{} && {}", "({}) && ({})", "{} || {}", "({} =?= {})", "({} =!= {})", "{} >= {}",
         "!({} == {})", "({}) ?: ({})", "ifThenElse({}, 1, {})", "{} ? {} : true"]
    )  # fmt: skip
    return form.format(*(random_expression(chance, chance.randrange(depth)) for _ in "12"))


def random_ad(chance, attribute):
    names = chance.sample("abcd", chance.randrange(5))
    ad = {name: random_expression(chance, chance.randrange(2)) for name in sorted(names)}
    return ad | {attribute: random_expression(chance, 3)}


def whole(ad):
    ad = {"requirements": "start"} | ad
    return ClassAd({name: ExprTree(text) for name, text in ad.items()})


def test_it_agrees_with_matching_each_whole_pair():
    chance, matcher, matches = random.Random(1), Matcher(), 0
    for _ in range(5):  # later rounds meet kept results
        jobs = [random_ad(chance, "requirements") for _ in range(60)]
        machines = [random_ad(chance, "start") for _ in range(60)]
        whole_jobs = list(map(whole, jobs))
        for machine, found in zip(machines, matcher.match(jobs, machines), strict=True):
            expected = list(map(whole(machine).symmetricMatch, whole_jobs))
            assert [not found.jobs >> index & 1 for index in range(60)] == expected, machine
            matches += sum(expected)
    assert matches > 300


@pytest.mark.parametrize(
    ("requirements", "start", "certain"),
    [
        ("TARGET.Site == 2", "true", True),
        ("TARGET.HAS_X =?= true", "true", False),
        ("HAS_X && Site == 2", "true", True),
        ("HAS_X || Site == 2", "true", False),
        ("MY.Absent", "true", True),
        ("true", 'TARGET.Group =?= "a"', True),
        ("true", "MY.HAS_X", False),
    ],
)
def test_a_mismatch_is_certain_unless_the_machine_lacks_what_it_reads(requirements, start, certain):
    [found] = Matcher().match([{"requirements": requirements}], [{"start": start, "site": "1"}])
    assert (found.jobs, found.certain, found.of_job) == (1, certain, start == "true")
    assert found.clause in requirements + start
    assert not (certain and "HAS_X" in found.clause)


def test_results_that_depend_on_the_time_are_not_kept():
    matcher = Matcher()
    jobs = [{"requirements": "TARGET.Now > 0"}, {"requirements": "time() > 0"}]
    matcher.match(jobs, [{"start": "CurrentTime > 0", "now": "time()"}])
    assert not any(matcher._kept.values())


def bomb(name):
    """Attributes that would take 2**60 steps. The library gives up on each after half a second."""
    steps = {f"s{n}": f"s{n + 1} + s{n + 1}" for n in range(60)}
    return steps | {name: all_of(f"s0 > {n}" for n in range(100)), "s60": "1"}


def test_an_ad_that_takes_too_long_spoils_only_itself():
    good_job, good_machine = {"requirements": "true"}, {"start": "TARGET.Group =!= false"}
    jobs = [good_job | bomb("group"), good_job]  # the machine's clause meets the job's fault
    machines = [good_machine, bomb("start"), {"start": all_of(["1 +"])}]

    async def match():
        process = MatcherProcess()
        try:
            found = await process.match(jobs, machines)
            return found, list(map(process.is_too_costly, jobs + machines))
        finally:
            await process.close()

    found, costly = asyncio.run(match())
    assert [each.jobs for each in found] == [0b01, 0b11, 0b11]
    assert costly == [True, False, False, True, False]
    assert [each.invalid for each in found] == ["", "", "1 +"]
