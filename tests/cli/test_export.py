"""Exporting jobs, and adding them again."""

from click.testing import CliRunner

from conveyor_pg.cli import main


def test_a_copy_has_every_digit_and_every_job(sync_app, cli, sql, tmp_path):
    data = '{"price": [1234567890.123456789012, 0.1, 2]}'
    cli("add", "q", "a", data, "--dedup-key", "k")
    sql("update conveyor.jobs set state = 'completed', result = data")
    cli("add", "q", "a", "2", "--dedup-key", "k")
    (file := tmp_path / "jobs.jsonl").write_text(cli("jobs", "export", "q").stdout)
    assert file.read_text().count("1234567890.123456789012") == 2
    cli("add", "copy", "--file", str(file))
    copies = "select data::text, dedup_key from conveyor.jobs where queue_name = 'copy' order by id"
    assert sql(copies) == [(data, None), ("2", "k")]


def test_an_export_is_added_back_unless_it_is_incomplete(sync_app, url, tmp_path):
    def command(*words):
        return CliRunner().invoke(main, [*words, "--url", url])

    queue = sync_app.queue()
    queue.add("a", {"n": 2**60}, group="007", ordered=True, meta={"k": "é"}, priority=3)
    queue.add("a", delay="1h", expires="2h", dedup_key="k", max_attempts=2)
    queue.add("other")
    exported = command("jobs", "export", "q", "--job-name", "a").stdout
    file = tmp_path / "jobs.jsonl"
    file.write_text(exported + '{"error": "INCOMPLETE: gone"}', "utf-8")
    cut = command("add", "copy", "--file", str(file))
    assert cut.exit_code == 2 and "did not finish" in cut.stderr
    file.write_text(exported, "utf-8")
    assert command("add", "copy", "--file", str(file)).stdout == "Added 2 jobs.\n"

    def kept(job):
        due = job.run_at if job.state == "delayed" else None
        return job.as_dict() | {"id": 0, "queue_name": "", "created_at": None, "run_at": due}

    copies = sync_app.queue("copy").get_jobs()
    assert list(map(kept, copies)) == list(map(kept, queue.get_jobs(job_name="a")))
    assert command("jobs", "export", "q", "-o", str(tmp_path / "jobs.csv")).exit_code == 0
    assert '"\'007"' in (tmp_path / "jobs.csv").read_text("utf-8-sig").splitlines()[1]
