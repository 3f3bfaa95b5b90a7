def test_get_returns_the_values_in_the_order_of_the_refs(ray):
    double = ray.remote(lambda number: 2 * number)
    assert ray.get([double.remote(2), ray.put(0), double.remote(1)]) == [4, 0, 2]
