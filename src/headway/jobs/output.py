"""Makes a batch's output and error files from its spool."""

from collections import Counter
from contextlib import suppress

from headway.exceptions import StorageError
from headway.jobs.folder import DataFolder
from headway.jobs.pace import Pace
from headway.jobs.records import Batch, File, Part, Status, new_file_id
from headway.jobs.spool import Spool


def make_files(
    batch: Batch, ending: Status, spool: Spool, folder: DataFolder, pace: Pace
) -> dict[str, File]:
    """Those of "output" and "error" that have any lines. Both are in the input's order.

    If the disk has no room for them they stay in the spool, so that the batch can still end.
    """
    parts = Part(batch.id, "output", ending), Part(batch.id, "error", ending)
    ids = {part.kind: new_file_id() for part in parts}
    written = None
    with suppress(StorageError):
        written = _write(ids["output"], ids["error"], ending, spool, folder, pace)
    sizes = written or _measure(ending, spool, pace)
    for kind, id in ids.items():
        if not (written and sizes[kind]):
            folder.content(id).unlink(missing_ok=True)
    return {
        part.kind: File(
            id=ids[part.kind],
            tenant=batch.tenant,
            filename=f"{batch.id}_{part.kind}.jsonl",
            purpose="batch_output",
            bytes=sizes[part.kind],
            lifetime=batch.output_lifetime,
            in_spool=None if written else part,
        )
        for part in parts
        if sizes[part.kind]
    }


def _write(
    output_id: str, error_id: str, ending: Status, spool: Spool, folder: DataFolder, pace: Pace
) -> dict[str, int]:
    with folder.writing(output_id) as output, folder.writing(error_id) as errors:
        files = {"output": output, "error": errors}
        for kind, text in spool.outcomes(ending):
            files[kind].write(text)
            pace.breathe()
        return {kind: file.tell() for kind, file in files.items()}


def _measure(ending: Status, spool: Spool, pace: Pace) -> dict[str, int]:
    sizes = Counter[str]()
    for kind, text in spool.outcomes(ending):
        sizes[kind] += len(text)
        pace.breathe()
    return sizes
