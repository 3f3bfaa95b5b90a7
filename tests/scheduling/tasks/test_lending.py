from headway.scheduling.tasks.lending import CpuLenders


def test_a_node_lends_only_what_bulk_tasks_hold_there():
    lenders = CpuLenders()
    assert lenders.choose(1, []) is None
    for node in "bab":
        lenders.report(node, 1, bulk_cpus=3)
    borrowed = []
    while node := lenders.choose(1, borrowed):
        borrowed.append((node, 1))
    assert borrowed == [("a", 1), ("b", 1), ("b", 1)]
    assert lenders.choose(2, []) == "b"


def test_the_latest_reports_stand_for_the_bulk_tasks_that_are_left():
    lenders = CpuLenders()
    for node in "abc":
        lenders.report(node, 1, bulk_cpus=2)
    assert lenders.choose(1, []) == "b"
    lenders.keep(1)
    assert lenders.choose(1, []) == "c"
    lenders.keep(0)
    assert lenders.choose(1, []) is None
