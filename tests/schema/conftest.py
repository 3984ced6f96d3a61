import logging

import pytest

from conveyor_pg import migrate
from tests.releases.rolling import RELEASE_COMMIT, export_release
from tests.support import need


@pytest.fixture(scope="session")
def release_tree(tmp_path_factory):
    """The source of release 0.1."""
    folder = tmp_path_factory.mktemp("release")
    need(export_release(folder), f"git, with release 0.1 (commit {RELEASE_COMMIT}) in this clone,")
    return folder


@pytest.fixture
def old_url(empty_url):
    migrate(empty_url, revision="0001")
    return empty_url


@pytest.fixture
def before_each_step(caplog):
    """Registers a function, which the migrating thread calls with the name of each step."""
    logger, functions = logging.getLogger("conveyor_pg.schema"), []

    def call(record):
        for function in functions if record.levelno == logging.INFO else []:
            function(record.getMessage())
        return True

    caplog.set_level(logging.INFO, logger.name)
    logger.addFilter(call)
    yield functions.append
    logger.removeFilter(call)
