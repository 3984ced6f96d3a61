"""A worker says when it is paused and resumed."""

from tests.support import Recorder, wait_for


def test_each_real_change_is_emitted_once(app, sql):
    worker, other, heard = app.worker(Recorder(), start=False), app.worker(Recorder()), []
    for kind in "paused", "resumed":
        worker.events.on(kind, heard.append)

    def expect(*events):
        wait_for(lambda: len(heard) >= len(events))
        assert [(event.type, event.actor) for event in heard] == list(events)
        heard.clear()

    worker.pause(), worker.pause()
    expect(("paused", None))
    worker.start()
    worker.resume(), worker.resume()
    expect(("resumed", None))

    app.store.pause_worker(other.id)
    with sql.transaction():  # Even a pause that ends before the worker could see it is heard.
        sql("select conveyor.act_as('ada', null)")
        for paused in True, True, False:
            sql("update conveyor.workers set paused = %s where id = %s", paused, worker.id)
    expect(("paused", "ada"), ("resumed", "ada"))

    app.store.pause_worker(worker.id, actor="bob", reason="a bad disk")
    wait_for(lambda: heard)
    assert (heard[0].worker_id, heard[0].reason) == (worker.id, "a bad disk")
    worker.pause(), worker.resume()  # It was paused already, and still is.
    app.store.resume_worker(worker.id, actor="bob")
    expect(("paused", "bob"), ("resumed", "bob"))
