"""Where each rank is, and so who is to blame for a stall."""

from commcheck._status import diagnosis, first_rank, polling, questions, termination
from commcheck._status.absence_report import (
    Presence,
    Stall,
    describe_rank,
    least_wait,
    table_of_ranks,
    write_deadlock,
    write_report,
)
from commcheck._status.diagnosis import Certainty, Diagnosis, RankStatus, Wait
from commcheck._status.job import (
    assessment,
    error_output,
    files,
    findings,
    lateness,
    recorder,
    reports,
    runtime,
)
from commcheck._status.job import model as job_model
from commcheck._status.job.assessment import TERMINATED
from commcheck._status.job.lateness import Evidence
from commcheck._status.job.model import JobFinding, JobReport, Lateness, RankRecord, RecordedCall
from commcheck._status.job.recorder import RankRecorder
from commcheck._status.job_id import JOB_KEY, Job, read_job
from commcheck._status.polling import WaitingCall, investigate
from commcheck._status.store_loss import host_left, report_store_loss, store_lost
from commcheck._status.watcher import Watched, Watcher

__all__ = [
    "JOB_KEY",
    "TERMINATED",
    "Certainty",
    "Diagnosis",
    "Evidence",
    "Job",
    "JobFinding",
    "JobReport",
    "Lateness",
    "Presence",
    "RankRecord",
    "RankRecorder",
    "RankStatus",
    "RecordedCall",
    "Stall",
    "Wait",
    "WaitingCall",
    "Watched",
    "Watcher",
    "assessment",
    "describe_rank",
    "diagnosis",
    "error_output",
    "files",
    "findings",
    "first_rank",
    "host_left",
    "investigate",
    "job_model",
    "lateness",
    "least_wait",
    "polling",
    "questions",
    "read_job",
    "recorder",
    "report_store_loss",
    "reports",
    "runtime",
    "store_lost",
    "table_of_ranks",
    "termination",
    "write_deadlock",
    "write_report",
]
