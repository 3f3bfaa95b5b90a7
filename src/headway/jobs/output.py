"""Writes a batch's output and error files from its spool."""

from contextlib import closing

from headway.jobs.folder import Folder
from headway.jobs.pace import Pace
from headway.jobs.records import Batch, File, Status, new_file_id
from headway.jobs.results import Place
from headway.jobs.spool import Spool


def write_files(
    batch: Batch, ending: Status, spool: Spool, folder: Folder, pace: Pace
) -> dict[str, File]:
    """Those of "output" and "error" that have any lines. Both are in the input's order."""
    reason = f"batch_{ending}", f"the batch was {ending} before this request was answered"
    ids = {"output": new_file_id(), "error": new_file_id()}
    with (
        folder.writing(ids["output"]) as output,
        folder.writing(ids["error"]) as errors,
        closing(spool.outcomes()) as outcomes,
    ):
        for outcome in outcomes:
            if isinstance(outcome, Place):
                outcome = True, outcome.skipped(*reason).text
            failed, text = outcome
            (errors if failed else output).write(text)
            pace.breathe()
        output.flush()  # or a full disk could fail it after the other has been kept
        sizes = {"output": output.tell(), "error": errors.tell()}
    files = {}
    for kind, id in ids.items():
        if sizes[kind]:
            files[kind] = File(
                id=id,
                tenant=batch.tenant,
                filename=f"{batch.id}_{kind}.jsonl",
                purpose="batch_output",
                bytes=sizes[kind],
                lifetime=batch.output_lifetime,
            )
        else:
            folder.content(id).unlink()
    return files
