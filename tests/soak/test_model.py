"""The database against a simple model, and proof that the model notices a missing safeguard.

For a longer run, set MODEL_WALKS to some thousands.
"""

import os

import pytest

from tests.soak.sabotage import rewrite
from tests.soak.walk import Walk

pytestmark = pytest.mark.slow

RARE_WALKS = [1186, 1709, 1753]  # In these, a group is served while one of its names is full.

# The rule that must break, and the change to a function that breaks it.
SABOTAGES = [
    ("no job starts against its group's pause",
     "group_pauses_covering", r"conveyor.name_covers\(job_name, queue, name\)", "job_name = '__all__'"),
    ("no job starts against its order", "ordered_head", "order by", r"and state <> 'delayed' \g<0>"),
    ("no job starts against its group's limit", "count_running", "where state = 'active'", "where false"),
    ("no job starts against a limit", "gates", "and name = gated", r"\g<0> and group_name is null"),
    ("no job is stranded", "release_groups", "ordered or is_unsure\\), ", "is_unsure), "),
    ("no job is stranded", "take_barrier", "and may_unblock", "and false"),
    ("priority is first", "can_take_better", "return is_found is true", "return false"),
    ("groups take turns", "serve_groups", r"next_turn := back \+ place", "next_turn := job.turn + 0"),
]  # fmt: skip


def test_the_database_behaves_like_the_model(sync_app, sql):
    for seed in [*RARE_WALKS, *range(int(os.environ.get("MODEL_WALKS", 40)))]:
        walk = Walk(sync_app, sql, seed)
        if error := walk.broken_rule():
            pytest.fail(f"walk {seed}:\n{walk.explain(error)}", pytrace=False)


def test_the_model_notices_each_safeguard_that_is_removed(sync_app, sql):
    for rule, *change in SABOTAGES:
        original = rewrite(sql, *change)
        errors = (Walk(sync_app, sql, seed).broken_rule() for seed in range(300))
        assert any(error and error.args[0] == rule for error in errors), change
        sql(original)
