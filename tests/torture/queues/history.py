"""What a history of requests, runs and results shows. It knows nothing of how tasks work."""

import collections
import math

from .jobs import LIMITS

UNANSWERED = "requests after which no run started"
CROWDED = "runs beyond their name's limit"
CHANGED = "runs without their sender's arguments or options"
EARLY = "results, chains or chords that said done too soon"


class History:
    def __init__(self, events):
        self._all = collections.defaultdict(list)
        self._by_job = collections.defaultdict(list)
        for event in events:
            self._all[event["event"]].append(event)
            self._by_job[event["event"], event.get("job")].append(event)
        self._ends = {end["run"]: end for end in self._all["ended"]}

    def count(self, event):
        return len(self._all[event])

    def violations(self):
        return {
            UNANSWERED: self.unanswered(),
            CROWDED: self._crowded(),
            CHANGED: self._changed(),
            EARLY: self._early(),
        }

    def unanswered(self):
        return [request for request in self._all["asked"] if not self._is_answered(request)]

    def jobs_begun_since(self, moment):
        return {run["job"] for run in self._all["began"] if run["at"] > moment}

    def _is_answered(self, request):
        job = request["job"]
        if _may_skip(job) and self._by_job["succeeded", job]:
            return True
        return self._has_ended(job, began_after=request["asked_at"], ended_before=math.inf)

    def _has_ended(self, job, began_after, ended_before):
        ends = [self._end_of(run) for run in self._by_job["began", job] if run["at"] > began_after]
        return any(end < ended_before for end in ends)

    def _end_of(self, run):
        """A run that was killed has none."""
        return self._ends[run["run"]]["at"] if run["run"] in self._ends else math.inf

    def _crowded(self):
        """Of a run that was killed, or knows that it lost its lock, only the start is sure."""
        crowded = []
        ends_by_lock = collections.defaultdict(list)
        for run in sorted(self._all["began"], key=lambda run: run["at"]):
            ends = [end for end in ends_by_lock[run["lock"]] if end > run["at"]]
            if len(ends) >= LIMITS.get(run["lock"].partition(":")[0], 1):
                crowded.append(run)
            end = self._ends.get(run["run"])
            if end and not end["lost"]:
                ends.append(end["at"])
            ends_by_lock[run["lock"]] = ends
        return crowded

    def _changed(self):
        sent = {request["job"]: request["seen"] for request in self._all["asked"]}
        return [r for r in self._all["began"] if r["seen"] != sent.get(r["job"], r["seen"])]

    def _early(self):
        sent = [request for request in self._all["asked"] if request["id"]]
        asked_at = {request["id"]: request["asked_at"] for request in reversed(sent)}

        def is_true(claim):
            job = claim["job"]
            began_after = asked_at.get(claim.get("id"), 0)
            return _may_skip(job) or self._has_ended(job, began_after, ended_before=claim["at"])

        claims = self._all["succeeded"] + self._all["followed"]
        return [claim for claim in claims if not is_true(claim)]


def _may_skip(job):
    """For another job. One with a name of its own could only skip for a copy of itself."""
    return job.startswith("skip ") and not job.startswith("skip own ")
