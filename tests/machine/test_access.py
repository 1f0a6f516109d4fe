import pytest

from toolpost import Principal, UsageError
from toolpost.machine.access import NO_TENANT, OPERATOR, Access

ANA, LI = Principal("ana", tenant="acme"), Principal("li", tenant="acme")
OTHER_ANA, BARE_ANA = Principal("ana", tenant="globex"), Principal("ana")
EVERYONE = [ANA, LI, OTHER_ANA, BARE_ANA]


def seen_by(access, agent="desk"):
    return [owner for owner in EVERYONE if access.sees_run(agent, owner)]


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a" * 257, 7])
def test_an_id_or_a_tenant_is_short_printable_text(name):
    with pytest.raises(UsageError, match=r"^A principal's id must be 1 to 256 printable"):
        Principal(name)
    with pytest.raises(UsageError, match=r"^A tenant must be"):
        Principal("ana", tenant=name)
    assert Principal("a" * 256).id == "a" * 256


def test_a_lone_scope_is_one_name():
    assert Principal("ana", "orders").scopes == {"orders"}
    for wrong in ([""], [7]):
        with pytest.raises(UsageError, match=r"^A principal's scopes must be non-empty strings"):
            Principal("ana", wrong)


def test_attributes_read_the_same_as_after_a_restart():
    given = {"tags": ("a",), 1: None}
    assert Principal("ana", attributes=given).attributes == {"tags": ["a"], "1": None}
    assert Principal("ana").attributes == {}


@pytest.mark.parametrize("wrong", [{"a": float("nan")}, {"a": object()}, ["a"]])
def test_attributes_must_be_json(wrong):
    with pytest.raises(UsageError, match=r"^A principal's attributes must be a dict of JSON"):
        Principal("ana", attributes=wrong)


def test_attributes_have_a_limit():
    Principal("ana", attributes={"a": "x" * 65_527})
    with pytest.raises(UsageError, match="65536 bytes at most"):
        Principal("ana", attributes={"a": "x" * 65_528})


@pytest.mark.parametrize("person", EVERYONE)
def test_a_person_is_a_tenant_and_an_id_together(person):
    for access in (Access.of_owner(person), Access.of_visitor(person, "desk")):
        assert (seen_by(access), access.person) == ([person], person)


def test_code_that_names_nobody_sees_everything():
    assert seen_by(Access.of_owner(None)) == seen_by(Access.of_decider("li")) == EVERYONE


def test_a_decider_stays_in_their_tenant():
    assert seen_by(Access.of_decider(LI)) == [ANA, LI]
    assert Access.of_decider("ana").person == BARE_ANA
    assert Access.of_decider(BARE_ANA) == Access.of_whole_store(tenant=NO_TENANT, person=BARE_ANA)


def test_an_operator_sees_their_tenant_or_with_none_all():
    assert seen_by(Access.of_visitor(Principal("op", OPERATOR, "acme"), "desk")) == [ANA, LI]
    assert seen_by(Access.of_visitor(Principal("op", OPERATOR), "desk")) == EVERYONE


def test_a_visitor_is_not_trusted_and_reaches_one_agent():
    access = Access.of_visitor(ANA, "desk")
    assert (access.trusted, seen_by(access, "other")) == (False, [])
    assert seen_by(Access.of_whole_store().within("desk"), "other") == []


def test_an_approver_sees_the_calls_of_their_scope_and_not_the_runs():
    access = Access.of_visitor(Principal("li", "finance", "acme"), "desk")
    assert [each for each in EVERYONE if access.sees_call("desk", each, ["finance"])] == [ANA, LI]
    assert [each for each in EVERYONE if access.sees_call("desk", each, [])] == [LI]
    assert not access.sees_call("other", ANA, ["finance"])
    assert seen_by(access) == [LI]
