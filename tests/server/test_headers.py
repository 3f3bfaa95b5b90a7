import time

import pytest
from starlette.datastructures import Headers

from headway.protocols.openai.tokens import TokenizeBody
from headway.server.keys import OPERATOR, PRINCIPAL_KEY, Principal
from headway.server.request import UrgencyHeaders


def parsed(headers, caller=OPERATOR):
    return UrgencyHeaders.parse({"headers": Headers(headers).raw, PRINCIPAL_KEY: caller})


@pytest.mark.parametrize(
    ("headers", "body", "priority"),
    [
        ({}, {}, 0),
        ({}, {"service_tier": "priority"}, -10),
        ({}, {"service_tier": "fast"}, -10),
        ({}, {"service_tier": "flex"}, 10),
        ({}, {"service_tier": "scale"}, 0),
        ({}, {"priority": "bulk"}, 10),
        ({}, {"priority": 0, "service_tier": "flex"}, 0),
        ({"X-Priority": "0"}, {"priority": 3}, 0),
        ({"X-Priority": "-2.5"}, {}, -2.5),
        ({"X-Priority": "bulk"}, {"service_tier": "priority"}, 10),
    ],
)
def test_a_header_wins_over_priority_and_priority_over_the_tier(headers, body, priority):
    urgency = parsed(headers).urgency(None, TokenizeBody(**body))
    assert (urgency.priority, urgency.deadline) == (priority, None)


@pytest.mark.parametrize(
    ("headers", "body", "keys", "deployments", "priority"),
    [
        ({"X-Priority": "1"}, {"priority": 2}, 3, 4, 1),
        ({}, {"priority": 2}, 3, 4, 2),
        ({}, {"service_tier": "flex"}, 3, 4, 10),
        ({}, {}, 3, 4, 3),
        ({}, {}, 0, 4, 0),
        ({}, {}, None, 4, 4),
    ],
)
def test_the_key_comes_between_the_body_and_the_deployment(
    headers, body, keys, deployments, priority
):
    urgency = parsed(headers, Principal("acme", priority=keys)).urgency(
        deployments, TokenizeBody(**body)
    )
    assert (urgency.priority, urgency.tenant) == (priority, "acme")


@pytest.mark.parametrize(
    ("headers", "body", "deployments", "priority"),
    [
        ({"X-Priority": "-1e308"}, {}, None, 5),
        ({}, {"priority": "interactive"}, None, 5),
        ({}, {"service_tier": "priority"}, None, 5),
        ({}, {"service_tier": "auto"}, None, 5),
        ({}, {}, -10, 5),
        ({}, {}, None, 5),
        ({"X-Priority": "bulk"}, {}, -10, 10),
    ],
)
def test_nothing_gives_a_key_better_than_its_best(headers, body, deployments, priority):
    asked = parsed(headers, Principal(best_priority=5))
    assert asked.urgency(deployments, TokenizeBody(**body)).priority == priority


def test_a_deadline_counts_from_the_headers_not_from_the_end_of_the_body():
    before = time.monotonic()
    headers = parsed({"X-Timeout": "5"})
    after = time.monotonic()
    assert before + 5 <= headers.urgency(None, TokenizeBody(priority=1)).deadline <= after + 5
