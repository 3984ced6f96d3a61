import pytest

from conveyor_pg.schema.statements import split, without_comments


@pytest.mark.parametrize(
    "statement",
    [
        "select $function$ ; $$ ; $function$, $$;$$, $é1$;$é1$",
        'select 1 as "a;""b\'", 2 as a$b$',
        r"select 'it''s;', '\', E'\';', e'\\', ';'",
        "-- it's; $$\nselect /* ; /* ' */ ; */ 1",
        "select '--', '/*'",
        "create function pg_temp.f() returns int language sql begin atomic "
        'select case when true then t.end end from (select 1) t ("end"); select 2; end',
    ],
)
def test_a_semicolon_ends_a_statement_only_where_postgresql_says_so(statement, sql):
    assert split(f"{statement};\n;{statement} -- the end;") == [statement] * 2
    sql.execute(statement, prepare=True)  # which refuses several statements


def test_comments_alone_are_no_statement():
    assert split("-- nothing\n/* here; */") == []
    assert without_comments("-- why\n/* and how */ select 1") == "select 1"
