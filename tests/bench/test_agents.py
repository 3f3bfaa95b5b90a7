from itertools import pairwise

import jsonschema

from benchmarks.agent_loads import agent_requests


def test_each_turn_adds_a_valid_exchange_to_the_last_under_a_new_billing_header():
    requests = list(agent_requests())
    assert len({request["system"][0]["text"] for request in requests}) == len(requests) == 20
    schemas = {tool["name"]: tool["input_schema"] for tool in requests[0]["tools"]}
    for earlier, later in pairwise(requests):
        *kept, reply, answer = later["messages"]
        assert kept == earlier["messages"]
        if (call := reply["content"][-1])["type"] == "tool_use":
            jsonschema.validate(call["input"], schemas[call["name"]])
            assert answer["content"][0]["tool_use_id"] == call["id"]
