import pytest

from headway.backends.cpu import _kernels


@pytest.fixture(params=_kernels.variants())
def variant(request):
    """Each build of the kernels that this CPU can run."""
    return request.param
