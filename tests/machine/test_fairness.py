from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from toolpost import Principal
from toolpost.machine.fairness import has_place, share_of, with_reserve, without_claim


def test_people_of_one_tenant_share_and_people_of_none_do_not():
    assert share_of(Principal("a", tenant="t")) == share_of(Principal("b", tenant="t"))
    assert len({share_of(Principal(id)) for id in "at"} | {share_of(Principal("a", (), "t"))}) == 3


@given(st.integers(1, 64), st.lists(st.sampled_from("abcde"), max_size=200))
def test_places_are_bounded_and_one_tenant_alone_leaves_room(places, askers):
    held = Counter()
    for share in ["noisy"] * 200:
        held[share] += has_place(share, held, places)
    assert held["noisy"] == places
    assert has_place("quiet", held, places)
    for share in askers:
        held += Counter([share] * has_place(share, held, places))
    assert held.total() <= with_reserve(places)


def test_a_second_busy_tenant_leaves_a_place_for_a_third():
    held = Counter(first=32)
    while has_place("second", held, 32):
        held["second"] += 1
    assert held["second"] > 1 and has_place("third", held, 32)
    assert without_claim(held, 32) == ["first", "second"]
