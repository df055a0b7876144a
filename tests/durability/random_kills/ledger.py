"""What happened in the world, kept outside the store: one file for each job."""

import json
import os
from pathlib import Path


def job_of(name):
    """Everything in a job has a name that starts with the job's."""
    return name.partition("/")[0]


class Ledger:
    def __init__(self, folder):
        self._jobs = Path(folder, "jobs")
        self._open = Path(folder, "open")
        self._jobs.mkdir()
        self._open.mkdir()

    def note(self, kind, name, detail=""):
        # Led by a line break, since a kill can cut the write before it short.
        line = f"\n{json.dumps([kind, name, detail])}".encode()
        descriptor = os.open(self._jobs / job_of(name), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, line)
        os.close(descriptor)

    def entries(self, job):
        """The kind, name and detail of each, in order."""
        path = self._jobs / job
        found = []
        for line in path.read_text().splitlines() if path.exists() else ():
            try:
                found.append(tuple(json.loads(line)))
            except ValueError:
                continue
        return found

    def details(self, kind, name):
        return [entry[2] for entry in self.entries(job_of(name)) if entry[:2] == (kind, name)]

    def report(self, problem):
        self.note("problem", "problems", problem)

    def problems(self):
        return self.details("problem", "problems")

    def jobs(self):
        return sorted(path.name for path in self._jobs.glob("job-*"))

    def open_jobs(self):
        return sorted(path.name for path in self._open.iterdir())

    def open_job(self, job):
        (self._open / job).touch()

    def close_job(self, job):
        (self._open / job).unlink(missing_ok=True)
