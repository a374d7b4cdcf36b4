from datetime import datetime, timedelta

import pytest

from stoker.api.preload_job import MAX_JOBS
from stoker.operator.job_status import has_expired, job_status
from stoker.operator.jobs import admit, read_job
from stoker.protocol.status import DatasetStatus, JobStatus
from tests.operator.fake_kube import CREATED

START = datetime.fromisoformat(CREATED)
DONE = {"done": True, "cached_bytes": 500, "cached_files": 5}


class Job:
    """A job of 10 files and 1000 bytes on nodes a and b. Each step reads it anew, like an operator that restarted."""

    def __init__(self, uid="j1", **spec):
        self.spec = {"dataset": "imagenet", **spec}
        metadata = {"namespace": "team", "uid": uid, "generation": 1, "creationTimestamp": CREATED}
        self.resource = {"metadata": metadata, "spec": self.spec}
        self.first = self.step(0)

    @property
    def config(self):
        return read_job(self.resource).config

    def step(self, seconds, **parts):
        run = self.resource.get("status", {}).get("run", {}).get("id", "")
        usual = {"uid": "j1", "run": run, "owners": ["a", "b"], "snapshot": "s", "counted": True}
        usual |= {"files": 10, "total_bytes": 1000, "share_bytes": 500}
        reports = {
            node: DatasetStatus(name="", uid="", jobs=[JobStatus(**usual | part)]) for node, part in parts.items()
        }
        status = job_status(read_job(self.resource), reports, None, START + timedelta(seconds=seconds))
        self.resource["status"] = status.manifest()
        return status


def test_progress_is_summed_and_a_stalled_job_settles():
    job = Job()
    job.step(1, a={}, b={})
    parts = {"a": {"cached_bytes": 150, "cached_files": 1.5}, "b": {"cached_bytes": 50, "cached_files": 0.5}}
    status = job.step(3, **parts)
    shown = status.phase, status.progress, status.size, status.files, status.rate, status.time_left
    assert shown == ("Running", "20%", "200B/1000B", "2/10", "100B/s", "8s")
    assert job.step(5, **parts) == status
    stalled = job.step(60, **parts)
    assert stalled.rate is None
    assert job.step(600, **parts) == stalled


@pytest.mark.parametrize(
    "parts",
    [
        {"a": DONE},
        {"a": DONE, "b": {}},
        {"a": DONE, "b": DONE | {"run": "earlier"}},
        {"a": DONE, "b": DONE | {"uid": "another"}},
        {"a": DONE, "b": DONE | {"owners": ["b"]}},
        {"a": DONE, "b": DONE | {"owners": ["a", "b", "c"]}},
        {"a": DONE, "b": DONE | {"snapshot": "another"}},
    ],
)
def test_a_run_goes_on_until_all_its_owners_have_done_the_same_work(parts):
    job = Job()
    assert job.step(1, **parts).phase == "Running"
    assert job.config.active


def test_a_complete_job_stays_so_and_leaves_the_workers():
    job = Job()
    assert job.config.listed_after_ns == 0
    status = job.step(1, a=DONE, b=DONE)
    assert (status.phase, status.files, status.conditions[0].status) == ("Complete", "10/10", "True")
    assert (job.step(100), job.config) == (status, None)


def test_an_every_node_job_counts_each_byte_once_and_stays_with_the_workers():
    job = Job(placement="EveryNode")
    whole = DONE | {"share_bytes": 1000, "cached_bytes": 1000}
    assert job.step(1, a=whole, b={"share_bytes": 1000}).cached_bytes == 500
    assert job.step(2, a=whole, b=whole).phase == "Complete"
    assert not job.config.active


@pytest.mark.parametrize(
    ("cause", "reason", "words"),
    [
        ({"no_room": True}, "NoRoom", "no room in the cache or the quota on b"),
        ({"failures": 1, "first_failure": "x.tar: refused"}, "ObjectsFailed", "x.tar: refused"),
        ({}, "Evicted", "evicted"),
    ],
)
def test_a_run_that_leaves_something_out_says_how_much_which_and_why(cause, reason, words):
    short = DONE | {"cached_bytes": 400, "missing_files": 1, "missing": ["x.tar"]} | cause
    status = Job().step(1, a=DONE, b=short)
    assert [(each.type, each.status, each.reason) for each in status.conditions] == [
        ("Complete", "False", reason),
        ("Failed", "True", reason),
    ]
    assert status.conditions[0].message.startswith("100B of 1000B is not cached")
    assert words in status.conditions[0].message
    assert (status.missing, status.files) == (["x.tar"], "9/10")


def test_patterns_that_select_nothing_fail_and_mending_them_starts_a_run():
    job = Job(include=["trian/**"])
    nothing = {"done": True, "files": 0, "total_bytes": 0, "share_bytes": 0}
    assert job.step(1, a=nothing, b=nothing).conditions[0].reason == "NothingSelected"
    job.spec["include"] = ["train/**"]
    assert job.step(2).run.id != job.first.run.id
    assert job.config.include == ("train/**",)


def test_suspending_keeps_the_run():
    job = Job(bandwidth=" 10 MB/s")
    job.spec["suspend"] = True
    assert (job.step(1).phase, job.config) == ("Suspended", None)
    job.spec["suspend"] = False
    assert (job.config.run, job.config.bandwidth) == (job.first.run.id, 10**7)


def test_a_schedule_waits_lists_anew_and_makes_one_run_of_the_times_it_missed():
    job, hour = Job(schedule="0 2 * * *"), 3600
    assert (job.first.phase, job.first.next_run_time, job.config) == ("Scheduled", "2026-01-01T02:00:00Z", None)
    job.step(2 * hour)
    assert job.config.listed_after_ns == (int(START.timestamp()) + 2 * hour) * 10**9
    assert job.step(3 * hour, a=DONE, b=DONE).next_run_time == "2026-01-02T02:00:00Z"
    assert job.step(100 * hour).conditions[0].status == "False"
    assert job.step(101 * hour, a=DONE, b=DONE).next_run_time == "2026-01-06T02:00:00Z"


@pytest.mark.parametrize(("schedule", "cause"), [("61 * * * *", "bad minute"), ("0 0 30 2 *", "day-of-month")])
def test_a_schedule_that_cannot_work_is_named(schedule, cause):
    status = Job(schedule=schedule).first
    assert (status.phase, status.conditions[0].reason) == ("Pending", "BadInput")
    assert cause in status.conditions[0].message


def test_the_ttl_counts_from_the_end():
    job = Job(ttlSecondsAfterFinished=10)

    def expired(seconds):
        return has_expired(read_job(job.resource), START + timedelta(seconds=seconds))

    assert not expired(50)
    job.step(60, a=DONE, b=DONE)
    assert (expired(69), expired(70)) == (False, True)


def test_jobs_beyond_the_limit_are_queued():
    jobs = [read_job(Job(f"j{number:02}").resource) for number in range(MAX_JOBS + 1)]
    assert len(admit(jobs)) == MAX_JOBS
    assert [job.problem.reason for job in jobs if job.problem] == ["Queued"]
