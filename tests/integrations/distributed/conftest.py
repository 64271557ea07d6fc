import pytest

from tests.integrations.distributed.world import World


@pytest.fixture(scope="package")
def worlds():
    """Each starts at its first use."""
    by_size = {ranks: World(ranks) for ranks in (2, 3, 4)}
    yield by_size
    for world in by_size.values():
        world.stop()


@pytest.fixture
def world(request, worlds):
    return worlds[request.param]
