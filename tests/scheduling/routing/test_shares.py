from collections import Counter, deque

from headway.scheduling.routing.shares import JobShares, lines_in_flight


def test_jobs_get_equal_tokens_whatever_their_lines_cost_and_whenever_they_come():
    shares, flying, served = JobShares(), deque(), Counter()
    costs = {"early": 10, "late": 70}

    def add(job):
        for n in range(5000):
            shares.add((job, n), job, expected=30)

    add("early")
    for step in range(4000):
        if step == 1000:
            add("late")
            served.clear()
        flying += shares.release(room=16)
        assert len(flying) == lines_in_flight(16)
        job, _ = line = flying.popleft()
        shares.remove(line, costs[job])
        served[job] += costs[job]
    assert 0.48 < served["late"] / served.total() < 0.52
