"""A batch in an operator's terms. The API's own hide a pause, and call failed lines completed."""

from headway.jobs.records import Batch
from headway.protocols.parsing import Json

_MOST_PROBLEMS = 2


def describe_job(batch: Batch) -> Json:
    metadata, tally = batch.metadata or {}, batch.tally
    return {
        "id": batch.id,
        "name": metadata.get("name") or metadata.get("description") or batch.input_filename,
        "tenant": batch.tenant,
        "model": batch.model,
        "state": _state(batch),
        "reasons": _reasons(batch),
        "can_cancel": batch.status in ("validating", "in_progress"),
        "created_at": batch.created_at,
        "ended_at": batch.ended_at,
        "total": tally.total,
        "completed": tally.completed,
        "failed": tally.failed - tally.unanswered,
        "unanswered": tally.unanswered,
    }


def _state(batch: Batch) -> str:
    if batch.status == "completed" and batch.tally.failed:
        return "partly failed" if batch.tally.completed else "failed"
    if batch.problems and not batch.has_ended and batch.status != "cancelling":
        return "paused"
    return batch.status.replace("_", " ")


def _reasons(batch: Batch) -> list[str]:
    reasons = [problem.message for problem in batch.problems[:_MOST_PROBLEMS]]
    if len(batch.problems) > _MOST_PROBLEMS:
        reasons.append("other lines are at fault too")
    if batch.status == "expired":
        reasons.append(f"its window of {batch.completion_window} ended first")
    if error := batch.tally.first_error:
        reasons.append(f"first failure: {error}")
    return reasons
