"""Starting Serve, and running, inspecting and deleting apps."""


def test_start_opens_a_port_before_any_app_and_may_be_called_again(serve, http):
    assert http.get("/nothing").status_code == 404
    serve.start()
    serve.start(http_options=serve.HTTPOptions(port=http.base_url.port))
    assert http.get("/nothing").status_code == 404
