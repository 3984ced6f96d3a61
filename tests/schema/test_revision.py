"""Today's schema, the open revision, and `make revision`, which keeps the two the same."""

import difflib
import sys

import pytest

from conveyor_pg import migrate
from conveyor_pg.testing.fixtures import new_database
from scripts import revision
from tests.conftest import Sql
from tests.support import dump, run

ADVICE = "Run `make revision`, and write changes to tables, types and indexes by hand."
PARTS = ("operator", "producer", "worker")


def assert_same_schema(url, expected_url, advice=""):
    found, expected = (dump(each, "--schema-only") for each in (url, expected_url))
    if diff := list(difflib.unified_diff(found, expected, "migrated", "expected", lineterm="")):
        pytest.fail("\n".join([f"The schemas differ. {advice}", *diff]), pytrace=False)


def downgrade(url, to="0001", *options):
    return run([sys.executable, "-m", "alembic", *options, "downgrade", to], url)


@pytest.mark.slow
def test_a_fresh_load_of_todays_schema_equals_the_migrated_one(url, empty_url):
    revision.load(empty_url, revision.read_today())
    assert_same_schema(url, empty_url, ADVICE)


@pytest.mark.slow
def test_a_downgrade_gives_back_the_last_release(url, empty_url):
    migrate(empty_url, revision="0001")
    done = downgrade(url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_schema(url, empty_url, ADVICE)


@pytest.mark.slow
def test_roles_of_the_last_release_get_what_their_parts_get_today(new_role, url, empty_url):
    roles = {new_role(): parts for parts in [*([part] for part in PARTS), PARTS, []]}
    migrate(empty_url, revision="0001")
    for each in (url, empty_url):
        with Sql.connect(each, autocommit=True) as sql:
            for role, parts in roles.items():
                sql(f"grant select on conveyor.backlog to {role}")  # by hand
                for part in parts:
                    sql("select conveyor.grant_access(%s, %s)", role, part)
    migrate(empty_url)
    upgraded, expected = (
        sorted(line for line in dump(each, "--schema-only") if line.startswith("GRANT"))
        for each in (empty_url, url)
    )
    assert upgraded == expected, "revoke what a part has lost in 0002/restore_grants.sql"


BEFORE = """
create table conveyor.paused_job_names (a int);
create view conveyor.everything as select * from conveyor.paused_job_names;
do $$ begin create view public.paused_job_names as select * from conveyor.paused_job_names; end $$;
create function conveyor.base(x int) returns int language sql return x;
revoke execute on function conveyor.base from public;
create function conveyor.caller() returns int language sql return conveyor.base(1);
create view conveyor.called as select conveyor.caller() as n;
create function conveyor.first_row() returns conveyor.called language sql as 'table conveyor.called';
create function conveyor.retyped() returns int language sql return 1;
create procedure conveyor.removed() language sql begin atomic select 1; select 2; end;
create function conveyor.opened() returns int language sql return 1;
revoke execute on function conveyor.opened from public;
create function conveyor.untouched() returns int language sql return 1;
create function conveyor.fire() returns trigger language plpgsql as $$ begin return new; end $$;
create trigger moved before insert on conveyor.paused_job_names execute function conveyor.fire();
create trigger kept before delete on conveyor.paused_job_names execute function conveyor.fire();
alter table conveyor.paused_job_names enable always trigger moved;
create trigger writable instead of update on conveyor.called for each row execute function conveyor.fire();
"""
AFTER = (
    BEFORE.replace("(a int)", "(a int, b int)")
    .replace("view public.paused_job_names as", "view public.paused_job_names with (security_invoker) as")
    .replace("create function conveyor.base(x int)",
             "-- Why.\ncreate function conveyor.base(x int, y int = 0)")
    .replace("retyped() returns int language sql return 1", "retyped() returns text language sql return 'x'")
    .replace("removed()", "added()")
    .replace("revoke execute on function conveyor.opened from public",
             "comment on function conveyor.opened is 'It''s open'")
    .replace("begin return new", "begin return old")
    .replace("moved before insert", "moved after insert")
    + "alter table conveyor.paused_job_names enable replica trigger kept;"
    + "create function conveyor.uses_b() returns int language sql"
    + " return (select max(b) from conveyor.paused_job_names);"
)  # fmt: skip


@pytest.mark.parametrize("direction", ["upgrade", "downgrade"])
@pytest.mark.slow
def test_every_kind_of_change_is_generated_and_grants_survive(new_role, server_url, direction):
    role, folder = new_role(), revision.GENERATED.parent
    files = revision.generate(server_url, revision.split(BEFORE), revision.split(AFTER))
    assert "-- Why.\ncreate function conveyor.base" in files["upgrade_create.sql"]
    assert "untouched" not in "".join(files.values())
    old, new, by_hand = (BEFORE, AFTER, "add b int")
    if direction == "downgrade":
        old, new, by_hand = (AFTER, BEFORE, "drop b")
    grants = f"""grant execute on function conveyor.base to {role} with grant option;
                 grant select, update (n) on conveyor.called to {role};
                 grant insert on public.paused_job_names to {role};"""
    change = [
        (folder / "save_grants.sql").read_text(),
        files[f"{direction}_drop.sql"],
        f"alter table conveyor.paused_job_names {by_hand}",
        files[f"{direction}_create.sql"],
        (folder / "restore_grants.sql").read_text(),
    ]
    with new_database(server_url) as changed, new_database(server_url) as expected:
        revision.load(changed, [old, grants, *change])
        revision.load(expected, [new, grants])
        assert_same_schema(changed, expected)
