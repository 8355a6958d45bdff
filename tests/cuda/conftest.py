"""These tests are about CUDA. Those that take `device` also run on the CPU, which keeps their own code sound."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
