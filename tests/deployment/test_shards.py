"""Several databases as one: on three servers, of which one goes down and one hangs."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import (
    AsyncStore,
    DatabaseUnavailable,
    InvalidType,
    InvalidValue,
    SchemaError,
    ShardError,
    Shards,
    ShardUnavailable,
    Store,
    WaitTimeout,
    migrate,
)
from conveyor_pg.embedded import LocalPostgres
from conveyor_pg.testing.fixtures import new_database
from tests.proxy import Proxy
from tests.support import CLI, Recorder, changed, environment, wait_for, wait_for_state


@pytest.fixture
def other_url(server_url, template):
    with new_database(server_url, f"template {template} strategy file_copy") as url:
        yield url


def holds(store):
    return [pause.hold for pause in store.get_pauses()]


def answers(shards):
    with suppress(ShardUnavailable):
        return shards.get_status()


def notes(caught):
    return "\n".join(caught.value.__notes__)


def test_pausing_waiting_and_resuming_on_every_shard(app, other_url):
    stores = [app.store, app.new_store(other_url)]
    shards, handler = app.make("Shards", *stores), Recorder(is_open=False)
    a, b = shards.stores
    app.queue(store=stores[1]).add("mail", group="acme")
    app.worker(handler, store=stores[1])
    wait_for(lambda: handler.jobs)

    made = shards.pause("q", "mail", group="acme", hold="ops", duration="1h", reason="outage")
    assert [(name, p.group, p.reason) for name, p in made.items() if p.expires_at] == [
        (a, "acme", "outage"),
        (b, "acme", "outage"),
    ]
    assert [len(status.group_pauses) for status in shards.get_status("q").values()] == [1, 1]
    with pytest.raises(WaitTimeout, match=f"1 still running: job 1 .* of {b}"):
        shards.wait_until_idle("q", timeout=0)
    with pytest.raises(WaitTimeout) as caught, shards.paused("q", timeout=0.01):
        pytest.fail("the block ran")
    assert "lifted on every shard" in notes(caught) and [*map(holds, stores)] == [["ops"]] * 2

    shards.wait_until_idle("__all__", on_progress=lambda running: handler.gate.set())
    resumed = shards.resume("q", "mail", group="acme", hold="ops", ramp="1m")
    assert [len(each.lifted) for each in resumed.values()] == [1, 1]
    assert [len(store.get_ramps()) for store in stores] == [1, 1]
    with shards.paused("q") as taken:
        assert [*map(holds, stores)] == [[taken[a].hold]] * 2
    assert [*map(holds, stores)] == [[], []]
    with pytest.raises(KeyError) as caught, shards.paused("q") as taken:
        raise KeyError
    assert "stays paused on every shard" in notes(caught) and taken[b].hold in notes(caught)
    assert [*map(holds, stores)] == [[taken[a].hold]] * 2


def test_bad_input_and_a_shard_that_is_given_twice(url):
    store = Store(url)
    for stores in (
        [],
        [store, store],
        [store, Store(changed(url, password="x"), schema="conveyor")],
    ):
        with pytest.raises(InvalidValue, match=r"at least one|1 and 2 are the same database"):
            Shards(*stores)
    for wrong in (url, [store], AsyncStore(url)):
        with pytest.raises(InvalidType, match=r"one Store for each shard, not \w+$"):
            Shards(wrong)
    with Shards(store, Store(url, schema="absent"), Store(lambda: url)) as shards:
        a, b, c = shards.stores
        assert (b, c) == (f"{a} (schema absent)", "shard 3")
        with pytest.raises(InvalidValue, match="duration"):
            shards.pause("q", duration="soon")
        with pytest.raises(InvalidValue):  # which only the server refuses
            Shards(store).pause("q", " padded")
        with pytest.raises(ShardError) as caught:
            shards.pause("q")
        [first], errors = caught.value.results, caught.value.errors
        assert f"the same database as {first}" in str(errors[c if first == a else a])
        assert type(caught.value) is ShardError and type(errors[b]) is SchemaError
        assert holds(store) == ["default"]


def test_only_what_no_shard_knows_is_taken_for_a_typo(sync_app, other_url, caplog):
    other = sync_app.new_store(other_url)
    sync_app.queue("emails").add("send", group="acme")
    sync_app.queue("both").add("one", group="first")
    sync_app.queue("both", other).add("two", group="second")
    shards = Shards(other, sync_app.store)

    def warnings(*names, **group):
        caplog.clear()
        shards.pause(*names, **group)
        return [text for text in caplog.messages if "still waiting" not in text]

    assert warnings("emails", "send", group="acme") == warnings("both", "one", group="second") == []
    for typo, meant in [
        (warnings("emailz"), "emails"),
        (warnings("emails", "sendd"), "send"),
        (warnings("emails", group="acmee"), "acme"),
    ]:
        assert len(typo) == 1 and typo[0].endswith(f'Did you mean "{meant}"?')


def test_resuming_again_skips_no_failed_ordered_job(sync_app):
    queue, shards = sync_app.queue(), Shards(sync_app.store)
    job = queue.add("sync", group="g", ordered=True, max_attempts=1)
    sync_app.worker(lambda job: 1 / 0)
    wait_for_state(queue, job, "failed")
    shards.pause("q", group="g")
    for lifted in (1, 0):
        [resumed] = shards.resume("q", group="g").values()
        assert (len(resumed.lifted), len(resumed.remaining)) == (lifted, 1)
    shards.resume("q", group="g", hold=resumed.remaining[0].hold)
    assert holds(sync_app.store) == []


def test_handlers_on_two_shards_take_turns_at_their_windows(sync_app, other_url):
    stores = [sync_app.store, sync_app.new_store(other_url)]
    both, inside = threading.Barrier(2), threading.Lock()

    def handler(job):
        both.wait(20)
        with Shards(*stores[:: job.data]).paused("q", timeout=20):
            assert inside.acquire(blocking=False)
            inside.release()

    queues = [sync_app.queue(store=store) for store in stores]
    for queue, order in zip(queues, (1, -1), strict=True):
        job = queue.add("reindex", order, max_attempts=1)
        sync_app.worker(handler, store=queue.store)
    for queue in queues:
        wait_for_state(queue, job, "completed")


def test_a_write_that_commits_late_undoes_no_pause_and_leaves_no_hold(sync_app, console):
    store = sync_app.store
    hasty, patient = Shards(store, reply_timeout=0.1), Shards(store)
    patient.pause("q")
    wait_for(lambda: answers(hasty))
    console("select from conveyor.paused_job_names for update")
    with pytest.raises(ShardUnavailable, match="no reply"):
        hasty.resume("q")
    with pytest.raises(ShardUnavailable):
        hasty.pause("q", hold="other")
    console.rollback()
    wait_for(lambda: holds(store) == ["other"])

    console("lock table conveyor.paused_job_names")
    with pytest.raises(ShardUnavailable) as caught, hasty.paused("w"):
        pytest.fail("the block ran")
    assert "may still be paused" in notes(caught)
    console.rollback()
    wait_for(lambda: [c.action for c in store.get_pause_history("w")] == ["paused", "resumed"])


@pytest.mark.slow
def test_one_server_is_down_and_another_hangs(sync_app, local_binaries):
    with ExitStack() as stack:
        server, far = (stack.enter_context(LocalPostgres(settings={"fsync": "off"})) for _ in "ab")
        migrate(server.url)
        migrate(far.url)
        proxy = stack.enter_context(Proxy(far.port))
        hanging = Store(changed(far.url, port=proxy.port))
        shards = stack.enter_context(Shards(hanging, Store(server.url), sync_app.store))
        hangs, down, well = shards.stores

        with pytest.raises(ShardUnavailable) as caught, shards.paused("q") as taken:
            server.stop(crash=True)
        assert f"paused on {down}, and on no other" in notes(caught)
        assert taken[down].resume_command in notes(caught) and holds(hanging) == []
        for call in (shards.get_status, lambda: shards.wait_until_idle("q")):
            with pytest.raises(DatabaseUnavailable, match=down):
                call()
        with pytest.raises(ShardUnavailable), shards.paused("q"):
            pytest.fail("the block ran")
        assert holds(hanging) == holds(sync_app.store) == []

        proxy.partition()
        with pytest.raises(ShardUnavailable, match="no reply") as caught:
            Shards(*shards.stores.values(), reply_timeout=0.3).pause("q", hold="hasty")
        wait_for(lambda: holds(sync_app.store) == ["hasty"])
        assert hangs in caught.value.errors and down in caught.value.errors
        proxy.heal()
        with pytest.raises(ShardUnavailable) as caught:
            shards.pause("q")
        assert f"The pause is in force on {hangs}, {well}." in str(caught.value)
        assert f"{down}: cannot connect" in str(caught.value)
        assert server.password not in f"{caught.value} {caught.value.errors}"
        server.start()
        assert [*shards.pause("q")] == [hangs, down, well]


@pytest.mark.slow
def test_commands_with_several_urls(cli, url, other_url, sync_app):
    both = ["--url", url, "--url", other_url]
    absent = ["--url", changed(url, dbname="absent", password="hunter2")]
    a, b = Shards(Store(url), Store(other_url)).stores
    sync_app.queue().add("mail")

    def outcomes(*arguments):
        done = cli(*arguments, "--json")
        assert "hunter2" not in done.stdout + done.stderr
        return done.returncode, [entry["error"] is None for entry in json.loads(done.stdout)]

    paused = cli("pause", "q", "--job-name", "mail", "--wait", *both)
    assert (paused.returncode, paused.stderr) == (0, "")
    assert f"== {b} ==\nPaused 'mail'" in paused.stdout and "All 2 shards" in paused.stdout
    partly = cli("pause", "q", *absent, *both)
    assert partly.returncode == 3 and f"The pause is in force on {a}, {b}." in partly.stderr
    status = cli("status", *both, *absent)
    assert status.returncode == 3 and status.stdout.count("Pauses") == 2
    assert outcomes("resume", "q", *absent, *both) == (3, [True, True, False])
    assert outcomes("resume", "q", *both) == (5, [True, True])
    assert cli("resume", "q", "--job-name", "mail", *both).stdout.count("Nothing holds") == 2

    schemas = ["--schema", "conveyor", "--schema", "other"]
    assert outcomes("status", *both, *schemas) == (3, [True, False])
    assert outcomes("migrate", *absent, *both, "--schema", "x", *schemas) == (
        3,
        [True, True, False],
    )
    assert outcomes("doctor", *both, *schemas) == (1, [True, True])
    for words, *arguments in [
        ("takes one --url", "history", *both),
        ("belongs to one database", "pause", "--worker", "w", *both),
        ("the same database", "migrate", "--url", url, "--url", url),
        ("is empty", "pause", "q", "--url", url, "--url", ""),
        ("once for each", "status", *absent, *both, *schemas),
        ("duration", "pause", "q", "--for", "soon", *both),
    ]:
        refused = cli(*arguments)
        assert refused.returncode == 2 and words in refused.stderr


@pytest.mark.slow
def test_doctor_examines_one_shard_while_another_hangs(cli, url, other_url, console):
    began = "select sessions from pg_stat_database where datname = %s"
    other = conninfo_to_dict(other_url)["dbname"]

    def sessions():
        console("select pg_stat_clear_snapshot()")
        return console.value(began, other)

    console("lock table conveyor.jobs")
    before = sessions()
    with ThreadPoolExecutor() as threads, closing(console):
        doctor = threads.submit(cli, "doctor", "--url", url, "--url", other_url)
        wait_for(lambda: sessions() > before + 1)  # Its last check opens a second session.
    assert doctor.result().stdout.count("schema: at revision") == 2


@pytest.mark.slow
def test_watching_goes_on_while_a_shard_is_away(url, sync_app):
    command = [*CLI, "status", "--watch", "--url", changed(url, dbname="absent"), "--url", url]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as watch:
        try:
            assert any("/absent: cannot connect" in line for line in watch.stdout)
            sync_app.queue().pause(reason="seen live")
            assert any("seen live" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
            watch.stdout.read()
    assert watch.returncode == 0
