"""Adding and editing a job by hand. A payload comes as JSON text, and is stored digit for digit."""

import hashlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._display import exact_span, printable, quoted
from conveyor_pg._ops.enqueue.encoding import check_options
from conveyor_pg._ops.jobs import editing, inspecting
from conveyor_pg._payloads.text import parse_json
from conveyor_pg.client.actions import Action, LeftAlone, Reply
from conveyor_pg.client.actions.jobs import describe, find_job, obstacles
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.values.job import FINISHED, Job
from conveyor_pg.values.options import NewJob, Origin

# Even if each byte of it needs an escape, such a text fits in a request to the dashboard.
_EDITABLE_BYTES = 30_000
_AS_TYPED = Origin(lambda text: str(text).encode(), {}, {})


class Editable(NamedTuple):
    text: str
    digest: str


def _for_editing(text: str) -> str:
    """The same JSON, indented and with escapes for what cannot be seen. Numbers keep every digit."""
    return printable(msgspec.json.format(text, indent=2), keep_lines=True, literal=json.dumps)


def get_editable(store: Store, job_id: int) -> Editable | None:
    """The whole payload, for a form. None if it is too large for one: it is never cut."""
    stored = store._database.run(inspecting.get_data_text(job_id, _EDITABLE_BYTES))
    try:
        text = stored and _for_editing(stored)
    except RecursionError:
        return None
    if not text or len(text.encode()) > _EDITABLE_BYTES:
        return None
    return Editable(text, _digest(text))


def _digest(text: str) -> str:
    return hashlib.sha256(text.replace("\r\n", "\n").encode(errors="replace")).hexdigest()


def _as_typed(name: str, text: str, **options: Any) -> NewJob:
    """A job whose payload is this JSON text. It is checked, but not decoded and written again."""
    _payloads.encode("the payload", parse_json("the payload", text))
    new = NewJob(name, text, **options)
    new._origin = _AS_TYPED
    return new


def _length(what: str, duration: Any) -> str:
    return exact_span(timedelta(seconds=_checks.seconds(what, duration)))


def _describe_change(key: str, value: Any) -> str:
    if key == "data":
        return "a new payload"
    if key == "delay":
        is_later = _checks.seconds(key, value) > 0
        return f"due in {_length(key, value)}" if is_later else "due now"
    if key == "expires":
        return "no expiry" if value is None else f"expiring in {_length(key, value)}"
    if key == "timeout":
        return f"a timeout of {_length(key, value)}"
    return f"{key} {value}"


def edit(
    store: Store,
    actor: str | None,
    *,
    id: int,
    data_json: str | None = None,
    digest: str | None = None,
    priority: int | None = None,
    max_attempts: int | None = None,
    delay: str | float | None = None,
    expires: str | float | None = None,
    timeout: str | float | None = None,
    dry_run: bool = False,
) -> Reply:
    """`digest` is that of the payload that the person began from, which must still be the job's."""
    job = find_job(store, id, brief=True)
    given = {"priority": priority, "max_attempts": max_attempts}
    changes: dict[str, Any] = {k: v for k, v in given.items() if v not in (None, getattr(job, k))}
    lengths = {"delay": delay, "expires": expires, "timeout": timeout}
    changes |= {key: value for key, value in lengths.items() if value is not None}
    if expires == "never":
        changes["expires"] = None
    if data_json is not None and _digest(data_json) != digest:
        if digest is not None and digest != getattr(get_editable(store, id), "digest", None):
            raise LeftAlone(
                f"Job {id} was left alone: its payload has changed since you began. Start again."
            )
        changes = {"data": _as_typed(job.name, data_json), **changes}
    if not changes:
        return Reply(f"Nothing {'has been' if dry_run else 'was'} changed.")
    if not store._database.run(editing.update_job(job.queue_name, id, changes, dry_run)):
        find_job(store, id, brief=True)
        raise LeftAlone(f"Job {id} was left alone: it is running.")
    what = ", ".join(_describe_change(*change) for change in changes.items())
    message = f"This changes {describe(job)}: {what}." if dry_run else f"Changed job {id}: {what}."
    return Reply(message, warnings=_surprises(store, job, changes))


def _surprises(store: Store, job: Job[Any], changes: dict[str, Any]) -> tuple[str, ...]:
    warnings = []
    if job.state in FINISHED:
        warnings.append(f"It stays {job.state} until you retry it.")
    elif job.ordered and "delay" in changes and _checks.seconds("delay", changes["delay"]):
        warnings.append("The later ordered jobs of its group wait for it.")
    if "data" in changes:
        if (
            job.state != "completed"
            and store._database.run(inspecting.get_standing(job.id)).has_steps
        ):
            warnings.append("Its stored steps keep the results that they got from the old payload.")
        if job.dedup_key is not None:
            warnings.append("It keeps its dedup_key, even if that was made from the old payload.")
    return tuple(warnings)


def add(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str,
    data_json: str | None = None,
    group: str | None = None,
    priority: int | None = None,
    max_attempts: int | None = None,
    delay: str | float | None = None,
    dry_run: bool = False,
) -> Reply:
    options = {"group": group, "priority": priority, "max_attempts": max_attempts, "delay": delay}
    queue, checked = Queue(queue_name, store=store), check_options(options)
    new = _as_typed(_checks.name("the job's name", job_name), data_json or "null", **checked)
    in_group = f", in the group {quoted(group)}" if group else ""
    what = f"to the queue {quoted(queue_name)}{in_group}, {_describe_change('delay', delay or 0)}"
    if dry_run:
        is_known = job_name in store.get_job_names().get(queue_name, ())
        doubts = () if is_known else ("That queue knows no job of this name. Check the spelling.",)
        return Reply(f"This adds one {quoted(job_name)} job {what}.", warnings=doubts)
    [job] = queue.add_bulk([new])
    message = f"Added job {job.id} {quoted(job_name)} {what}."
    return Reply(message, {"id": str(job.id)}, obstacles(store, job.id))


ACTIONS: list[Action] = [add, edit]
