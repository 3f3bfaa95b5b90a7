import time

import pytest
from starlette.datastructures import Headers

from headway.protocols.openai.tokens import TokenizeBody
from headway.server.headers import UrgencyHeaders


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
    urgency = UrgencyHeaders.parse(Headers(headers)).urgency(None, TokenizeBody(**body))
    assert (urgency.priority, urgency.deadline) == (priority, None)


def test_a_deadline_counts_from_the_headers_not_from_the_end_of_the_body():
    before = time.monotonic()
    headers = UrgencyHeaders.parse(Headers({"X-Timeout": "5"}))
    after = time.monotonic()
    assert before + 5 <= headers.urgency(None, TokenizeBody(priority=1)).deadline <= after + 5
