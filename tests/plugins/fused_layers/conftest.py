import pytest

from isotrain import CannotBuild
from isotrain_plugins.fused_layers.kernels import Kernels, library


@pytest.fixture(scope="session", autouse=True)
def kernels():
    try:
        return Kernels(library())
    except CannotBuild as error:
        if "no C++ compiler" not in str(error) and "OpenMP" not in str(error):
            raise
        pytest.skip(str(error))
