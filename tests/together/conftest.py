import pytest

from conveyor_pg import Store
from conveyor_pg.testing.fixtures import new_database

pytest.register_assert_rewrite("tests.together.features")


@pytest.fixture(scope="session")
def shared_store(server_url, template):
    """Each test has queues of its own, which is far cheaper than a database of its own."""
    with (
        new_database(server_url, f"template {template} strategy file_copy") as url,
        Store(url) as store,
    ):
        yield store
