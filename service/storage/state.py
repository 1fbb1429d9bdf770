"""The state folder: `uploads/ID` while a dataset arrives, then `datasets/ID` and a catalogue row. A job
has a row, and `jobs/ID.input` or `jobs/ID.result`.

The row is written last and deleted first, so whatever a crash leaves is either whole or unlisted.
Every method blocks.
"""

import fcntl
import hashlib
import logging
import os
import threading
from pathlib import Path

from service.errors import Problem, StartupError
from service.storage.catalogue import Catalogue, JobRecord, Record
from service.storage.disk import full_disk_reported, sync_folder

log = logging.getLogger("sortyard")


class StateFolder:
    def __init__(self, root: Path) -> None:
        self._uploads, self._datasets, self._jobs = root / "uploads", root / "datasets", root / "jobs"
        for folder in (root, self._uploads, self._datasets, self._jobs):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock_file = (root / "lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another server is using {root}: call that one, or set SORTYARD_STATE_DIR") from None
        catalogue = root / "catalogue.sqlite"
        if not catalogue.exists() and (any(self._datasets.iterdir()) or any(self._jobs.iterdir())):
            raise StartupError(f"{catalogue} is missing: restore it, or move {root} away")
        self._catalogue = Catalogue(catalogue)
        self._catalogue_turn = threading.Lock()
        self.records_at_start = self._catalogue.records_at_start
        self.jobs_at_start = self._catalogue.jobs_at_start
        sync_folder(root)
        listed = {self._datasets / record.id for record in self.records_at_start}
        listed |= {self._job_file(job.id, "result" if job.finished_at else "input") for job in self.jobs_at_start}
        for path in [*self._uploads.glob("ds_*"), *self._datasets.glob("ds_*"), *self._jobs.glob("job_*")]:
            if path not in listed:
                path.unlink()

    def begin(self, id: str) -> int:
        with full_disk_reported():
            return os.open(self._uploads / id, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def commit(self, record: Record, descriptor: int) -> None:
        with full_disk_reported(record.bytes):
            os.ftruncate(descriptor, record.bytes)
            os.fsync(descriptor)
            record.sha256 = _digest(self._uploads / record.id)
            os.rename(self._uploads / record.id, self._datasets / record.id)
            sync_folder(self._datasets)
        with self._catalogue_turn:
            self._catalogue.save(record)

    def verify(self, record: Record) -> None:
        detail = "The dataset's file is damaged. Delete the dataset and upload it again."
        _verify(self._datasets / record.id, record.sha256, detail)

    def open(self, id: str) -> int:
        return os.open(self._datasets / id, os.O_RDONLY)

    def remove(self, id: str) -> None:
        self._remove(Record, id, self._datasets / id)
        (self._uploads / id).unlink(missing_ok=True)

    def create_job_file(self, id: str, kind: str) -> int:
        with full_disk_reported():
            return os.open(self._job_file(id, kind), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def commit_job_file(self, id: str, kind: str, descriptor: int) -> str:
        """Returns its checksum."""
        with full_disk_reported():
            os.fsync(descriptor)
            sync_folder(self._jobs)
        return _digest(self._job_file(id, kind))

    def verify_job_file(self, id: str, kind: str, sha256: str | None) -> None:
        _verify(self._job_file(id, kind), sha256, f"The job's {kind} is damaged. Send the job again.")

    def link_job_input(self, id: str, dataset_id: str) -> None:
        os.link(self._datasets / dataset_id, self._job_file(id, "input"))
        sync_folder(self._jobs)

    def open_job_file(self, id: str, kind: str) -> int:
        return os.open(self._job_file(id, kind), os.O_RDONLY)

    def remove_job_file(self, id: str, kind: str) -> None:
        self._job_file(id, kind).unlink(missing_ok=True)

    def save_job(self, record: JobRecord) -> None:
        with self._catalogue_turn:
            self._catalogue.save(record)

    def remove_job(self, id: str) -> None:
        self._remove(JobRecord, id, self._job_file(id, "result"))
        self.remove_job_file(id, "input")

    def _job_file(self, id: str, kind: str) -> Path:
        return self._jobs / f"{id}.{kind}"

    def _remove(self, kind: type[Record | JobRecord], id: str, file: Path) -> None:
        with self._catalogue_turn:
            try:
                self._catalogue.remove(kind, id)
            except Problem as problem:
                if problem.code != "out_of_memory":
                    raise
                # On a full disk the catalogue has no room for its journal until the file is gone.
                file.unlink(missing_ok=True)
                self._catalogue.remove(kind, id)
        file.unlink(missing_ok=True)

    def close(self) -> None:
        with self._catalogue_turn:
            self._catalogue.close()
        self._lock_file.close()


def _verify(path: Path, sha256: str | None, detail: str) -> None:
    if not path.exists() or _digest(path) != sha256:
        log.error("%s does not match its checksum", path)
        raise Problem("internal", detail)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
