"""The half of `benchmarks.compare` that runs in the network namespace, given the plan as JSON."""

import signal
import sys

from benchmarks.isolation import bring_up_loopback
from benchmarks.locations import LATEST_REPORT, PUBLISHED_PICTURE, PUBLISHED_REPORT
from benchmarks.picture import draw
from benchmarks.plan import Plan
from benchmarks.tables import markdown
from benchmarks.trials import run_trials
from headway.exceptions import HeadwayError


def measure(plan: Plan) -> None:
    bring_up_loopback()
    report = run_trials(plan)
    print(markdown(report))
    if report.failures:
        raise HeadwayError(f"not every server finished; the rest is in {LATEST_REPORT}")
    if plan.is_whole:
        report.save(PUBLISHED_REPORT)
        draw(report, PUBLISHED_PICTURE)
        print(f"Wrote {PUBLISHED_REPORT} and {PUBLISHED_PICTURE}", file=sys.stderr)
    else:
        print(f"Wrote {LATEST_REPORT}", file=sys.stderr)


if __name__ == "__main__":
    # Being told to end must unwind like Ctrl-C, or the server of the moment would live on.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        measure(Plan.model_validate_json(sys.argv[1]))
    except HeadwayError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
