from headway.scheduling.tasks.resources import UNIT
from headway.scheduling.tasks.window import MAX_AHEAD, SubmissionWindow

NODES = [{"CPU": 3}, {"CPU": 3}]


def cpus(window):
    return window.size().cpus / UNIT


def test_the_window_is_wider_than_the_cluster_only_for_short_tasks():
    window = SubmissionWindow(NODES)
    assert [window.expect(seconds) and cpus(window) for seconds in (1e-5, 1)] == [
        6 * (1 + MAX_AHEAD),
        6,
    ]


def test_the_window_narrows_while_tasks_wait_inside_the_cluster_but_always_lets_one_go():
    window = SubmissionWindow(NODES)
    demand = window.demand({"CPU": 2})
    assert not window.waited(demand, waited=0.2, ran=1)
    assert [window.waited(demand, waited=1, ran=1) and cpus(window) for _ in range(4)] == [
        4,
        2,
        2,
        2,
    ]
    window.widen([demand], NODES)
    assert cpus(window) == 6


def test_the_window_widens_only_by_tasks_that_fit_on_a_node_and_only_while_any_are_held():
    window = SubmissionWindow(NODES)
    demand = window.demand({"CPU": 2})
    window.widen([demand], [{"CPU": 1}, {"CPU": 1}])
    assert cpus(window) == 6
    window.widen([demand], [{"CPU": 3}, {"CPU": 1}])
    assert cpus(window) == 8
    window.undo_widening()
    assert cpus(window) == 6


def test_one_task_at_a_time_waits_in_the_cluster_for_a_resource_that_no_node_has_yet():
    window = SubmissionWindow(NODES)
    demand = window.demand({"CPU": 1, "late": 1})
    assert window.size().custom == demand.custom
    assert not any(window.demand({"CPU": 64}))
