"""Calls to a model find the replica that has their prefix."""

from collections import Counter

import pytest

from headway.hosting.handle import prompt_parts
from headway.scheduling.routing.affinity import (
    MAX_INDEXED_PREFIXES,
    MAX_PREFIX_HASHES,
    PrefixIndex,
    hash_prefixes,
)
from headway.scheduling.routing.balancing import Balancer, PendingCall
from headway.urgency import Urgency

SYSTEM = "Answer briefly. " * 200


class Replicas:
    def __init__(self, ids="xyz"):
        self.loads = dict.fromkeys(ids, (0, 0, 0))
        self.balancer = Balancer(self.loads.get)
        self.balancer.window = 100
        self.balancer.set_replicas(ids)

    def ask(self, *parts, tenant="", priority=0):
        call = PendingCall(
            None, Urgency(priority, None, tenant), None, prefix_hashes=hash_prefixes(parts)
        )
        self.balancer.add(call, 0)
        self.balancer.remove(call, 0)
        return call.replica.id


def test_chats_with_one_system_prompt_spread_and_each_stays_where_it_began():
    replicas, chats = Replicas(), [[SYSTEM, f"question {n}"] for n in range(30)]
    homes = [replicas.ask(*chat) for chat in chats]
    assert min(Counter(homes)[id] for id in "xyz") >= 8
    for turn in range(5):
        chats = [[*chat, "an answer", f"turn {turn}"] for chat in chats]
        assert [replicas.ask(*chat) for chat in chats[::-1]] == homes[::-1]


@pytest.mark.parametrize("prompt", [SYSTEM, list(range(3000))], ids=["text", "ids"])
def test_a_longer_prompt_follows_its_start(prompt):
    replicas = Replicas()
    assert len({replicas.ask(prompt[:length]) for length in range(100, 3000, 300)}) == 1


def test_another_tenant_has_no_preference():
    replicas = Replicas()
    assert replicas.ask(SYSTEM, tenant="a") != replicas.ask(SYSTEM, tenant="b")


def test_preference_gives_way_only_to_clearly_more_work_of_the_callers_class():
    replicas = Replicas()
    home = replicas.ask(SYSTEM)
    replicas.loads[home] = (0, 2, 500)
    assert replicas.ask(SYSTEM) == home
    replicas.loads[home] = (0, 20, 0)
    assert replicas.ask(SYSTEM, priority=-10) == home
    assert replicas.ask(SYSTEM) != home


def test_a_chat_whose_replica_has_gone_settles_on_another():
    replicas = Replicas()
    replicas.balancer.set_replicas(set("xyz") - {replicas.ask(SYSTEM)})
    assert replicas.ask(SYSTEM, "one") == replicas.ask(SYSTEM, "one", "two")


def test_the_least_recently_used_prefix_is_forgotten():
    prefixes = PrefixIndex()
    for each in (0, 1, 0, *range(2, MAX_INDEXED_PREFIXES + 1)):
        prefixes.sent("", (each,), "x", "x")
    assert [prefixes.holders("", (each,), "x") for each in (0, 1)] == [["x"], []]


def test_a_huge_prompt_has_few_prefix_hashes():
    assert (
        len(hash_prefixes(["a" * 4_000_000]))
        < len(hash_prefixes(["a"] * 100_000))
        == MAX_PREFIX_HASHES
    )


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ({"messages": [{"content": "a"}, {"content": [{"text": "b"}, {}]}, {}, 3]}, ["a", "b"]),
        ({"prompt": "a"}, ["a"]),
        ({"prompt": ["a", "b"]}, ["a"]),
        ({"prompt": [1, 2]}, [[1, 2]]),
        ({"prompt": [[1, 2], [3]]}, [[1, 2]]),
        ({"prompt": [], "messages": "a", "input": "b"}, []),
    ],
)
def test_the_prompt_is_found_in_a_body_of_any_shape(body, parts):
    assert list(prompt_parts(body)) == parts
