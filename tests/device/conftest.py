from tests.runtime.conftest import script

__all__ = ["script"]
