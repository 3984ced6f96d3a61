"""A run with only these cases makes no test database, so DATABASES still names the real one."""

from django.test import SimpleTestCase
from shop import jobs

from conveyor_pg import InvalidValue


class TheRealDatabase(SimpleTestCase):
    def test_is_out_of_reach(self):
        for use in (lambda: jobs.orders.add("ship"), jobs.worker.drain, jobs.worker.start):
            with self.assertRaisesMessage(InvalidValue, "is not a test database"):
                use()
