from tests.manual import examples, printed_by


def test_the_example_of_a_cluster_for_tests_runs():
    assert "3.0" in printed_by(examples("docs/guide/clusters.md")).splitlines()
