from glideway.server.storage.store import SiteRecord
from tests.builders import report
from tests.full_report import ODD_NAMES


def entries(pairs):
    return [(SiteRecord(site, each), each) for site, each in pairs]


def test_a_large_group_is_logged_in_order_with_each_name_intact(store):
    names = [*ODD_NAMES, "nul\0inside", "{}", *(f"site{number}" for number in range(250))]
    sent = [(name, report(idle)) for idle, name in enumerate(names)]
    assert store.append(entries(sent), now=1) == [True] * len(sent)
    logged = store.reports_after(0, 200) + store.reports_after(200, 200)
    assert [(each.site, each.report) for each in logged] == sent
    assert [each.position for each in logged] == list(range(1, len(sent) + 1))
    assert store.reports_after(len(sent), 200) == []


def test_a_repeat_takes_no_position_and_changes_no_record(store):
    first, second = report(1), report(2)
    store.append(entries([("a", first)]), now=1)
    group = entries([("a", second), ("a", first), ("b", first), ("a", second)])
    assert store.append(group, now=2) == [True, False, True, False]
    assert store.last_position() == 3
    assert {each.name: each.latest for each in store.sites()} == {"a": second, "b": first}
