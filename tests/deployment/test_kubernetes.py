"""The manifests agree with each other, with the command line and with the database."""

import http.client
import re
import subprocess

import pytest
import yaml

from conveyor_pg import NewJob, Queue, Store
from conveyor_pg._checks import seconds
from examples import emails
from tests.conftest import Sql
from tests.support import CLI, ROOT, changed, environment, kill, wait_for

GUIDE = (ROOT / "docs/operations/deploying.md").read_text("utf-8")
OBJECTS = {
    each["kind"]: each
    for path in (ROOT / "docker/kubernetes").glob("*.yaml")
    for each in yaml.safe_load_all(path.read_text())
}
POD, SCALER = OBJECTS["Deployment"]["spec"]["template"]["spec"], OBJECTS["ScaledObject"]["spec"]
[WORKER], [TRIGGER] = POD["containers"], SCALER["triggers"]
[MIGRATE] = OBJECTS["Job"]["spec"]["template"]["spec"]["containers"]
FLAGS = dict(zip(WORKER["args"][::2], WORKER["args"][1::2], strict=True))


def test_they_agree_with_each_other_and_with_the_guide():
    deployment, authentication = OBJECTS["Deployment"], OBJECTS["TriggerAuthentication"]
    template = deployment["spec"]["template"]
    assert deployment["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert SCALER["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert TRIGGER["authenticationRef"]["name"] == authentication["metadata"]["name"]
    assert WORKER["ports"] == [{"name": "http", "containerPort": int(FLAGS["--port"])}]
    assert FLAGS["--host"] == "0.0.0.0"
    assert POD["terminationGracePeriodSeconds"] >= seconds("", FLAGS["--shutdown-timeout"]) + 10
    assert TRIGGER["metadata"]["targetQueryValue"] == str(emails.worker.concurrency)

    secrets = [each["env"][0]["valueFrom"]["secretKeyRef"] for each in (MIGRATE, WORKER)]
    for secret in secrets + authentication["spec"]["secretTargetRef"]:
        assert f"secret generic {secret['name']} --from-literal={secret['key']}=" in GUIDE


def status_of(port, probe):
    assert probe["httpGet"]["port"] == "http"
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", probe["httpGet"]["path"])
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.slow
def test_their_commands_probes_and_query_work_under_the_least_roles(new_role, empty_url, cli):
    assert MIGRATE["command"][0] == WORKER["command"][0] == "conveyor-pg"
    assert cli(*MIGRATE["command"][1:], as_url=empty_url).returncode == 0
    worker_role, scaler_role = new_role(), new_role()
    [grants] = re.findall(r"```text\n(grant .*?)```", GUIDE, re.S)
    with Sql.connect(empty_url, autocommit=True) as owner:
        owner(grants.replace("scaler", scaler_role))

    with (
        Store(empty_url) as store,
        Sql.connect(
            changed(empty_url, user=scaler_role, password="secret"), autocommit=True
        ) as keda,
    ):

        def pods():
            metadata = TRIGGER["metadata"]
            return keda.value(metadata["query"]) / int(metadata["targetQueryValue"])

        store.grant(worker_role, "worker")
        queue = Queue(emails.worker.queue_name, store=store)
        assert pods() == 0
        queue.add_bulk([NewJob("send-email", {"to": "ada"})] * 150)
        assert pods() == SCALER["maxReplicaCount"]
        with queue.paused():
            assert pods() == 0

        flags = FLAGS | {"--host": "127.0.0.1", "--port": "0"}  # in place of the pod's own
        variables = {
            WORKER["env"][0]["name"]: changed(empty_url, user=worker_role, password="secret")
        }
        with subprocess.Popen(
            [*CLI, *WORKER["command"][1:], *(word for flag in flags.items() for word in flag)],
            env=environment(**variables),
            cwd=ROOT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as pod:
            try:
                port = int(pod.stderr.readline().rpartition(":")[2])
                for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                    wait_for(lambda kind=kind: status_of(port, WORKER[kind]) == 200)
                wait_for(lambda: pods() == 0)
                pod.terminate()
                assert pod.wait(POD["terminationGracePeriodSeconds"]) == 0
            finally:
                kill(pod)
        assert queue.get_job_counts()["completed"] == 150
