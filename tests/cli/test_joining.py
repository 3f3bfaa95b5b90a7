"""`address="auto"`, in a /dev/shm of its own, where no other test's server is to be found."""

from tests.runtime.conftest import output, script, small_shm

__all__ = ["script", "small_shm"]

PROGRAM = """
    import re
    sys.path.append(sys.argv[2])
    from headway import serve
    from tests.server.process import run_headway, serving_all

    def join(address):
        with headway.init(address=address):
            return serve.get_app_handle("default").remote(None).result()

    with serving_all("named:first", cwd=sys.argv[1]) as first:
        print(join("auto"))
        with serving_all("named:second", cwd=sys.argv[1]) as second:
            try:
                join("auto")
            except ValueError as error:
                for server in (first, second):
                    label = f"{server.url}, pid {server.process.pid}"
                    print(join(re.search(f'address="(.+)" +{label}', str(error))[1]))
            flags = "--port=0", "--address=auto"
            third = run_headway("serve", *flags, "named:first", cwd=sys.argv[1])
            print(third.returncode, first.url in third.stderr, second.url in third.stderr)
        print(join("auto"))
"""
NAMED = """
from headway import serve

first = serve.deployment(lambda body: "first", name="app").bind()
second = serve.deployment(lambda body: "second", name="app").bind()
"""


def test_auto_joins_the_only_server_and_names_both_of_two(
    script, small_shm, tmp_path, pytestconfig
):
    (tmp_path / "named.py").write_text(NAMED)
    said = output(script(PROGRAM, tmp_path, pytestconfig.rootpath, prefix=small_shm))
    assert said == ["first", "first", "second", "1 True True", "first"]
