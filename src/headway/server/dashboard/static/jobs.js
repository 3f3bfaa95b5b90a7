// The batch jobs' progress, with a rate from the counts that this page has seen.

import { byId, element, name, show } from "./dom.js";
import { duration, number } from "./words.js";

const RATE_SECONDS = 60;
const FEWEST_LINES = 4; // from which a rate is worth giving
const MOST_SHOWN = 12;

let histories = new Map();

export function showJobs({ jobs, now }) {
  histories = new Map(
    jobs.map((job) => {
      const earlier = (histories.get(job.id) ?? []).filter(({ at }) => at > now - RATE_SECONDS);
      return [job.id, [...earlier, { at: now, done: job.completed + job.failed }]];
    }),
  );
  const shown = jobs.slice(0, MOST_SHOWN).map((job) => ({ ...job, outlook: outlookOf(job) }));
  show(byId("jobs"), { shown, more: jobs.length - shown.length }, ({ more }) => {
    const rest = more ? [element("p", { class: "quiet" }, `and ${more} more`)] : [];
    return jobs.length ? [...shown.map(jobView), ...rest] : noJobs();
  });
}

function outlookOf(job) {
  const history = histories.get(job.id);
  const [first, last] = [history[0], history.at(-1)];
  if (job.status !== "in_progress" || last.done - first.done < FEWEST_LINES) return "";
  const rate = (last.done - first.done) / (last.at - first.at);
  const pace = rate < 1 ? `${number(60 * rate)} a minute` : `${number(rate)} a second`;
  return `${pace}, about ${duration(Math.max(1, (job.total - last.done) / rate))} left`;
}

function noJobs() {
  const command = element("code", {}, "headway batch IN.jsonl -o OUT.jsonl --url URL");
  return element(
    "p",
    { class: "empty" },
    "No job has run since the server started. Start one with ",
    command,
  );
}

function jobView(job) {
  const status = element(
    "span",
    { class: "status", "data-status": job.status },
    job.status.replace("_", " "),
  );
  return element(
    "article",
    { class: job.has_ended ? "job ended" : "job" },
    element("header", {}, element("b", { title: job.id }, name(job.name ?? job.id)), status),
    element(
      "p",
      { class: "owner quiet" },
      "Tenant",
      name(job.tenant),
      job.model ? ["on", name(job.model)] : null,
    ),
    job.total > 0 && progress(job), // there is no total until the file has been checked
    job.problem ? element("p", { class: "problem" }, job.problem) : null,
  );
}

function progress(job) {
  const counts = `${number(job.completed)} of ${number(job.total)} done`;
  const failures =
    job.failed > 0 && element("span", { class: "problem" }, `, ${number(job.failed)} failed`);
  const outlook = element("span", { class: "quiet" }, job.outlook);
  return [bar(job), element("footer", {}, element("span", {}, counts, failures), outlook)];
}

function bar(job) {
  const parts = ["completed", "failed"].map((kind) => {
    const part = element("i", { class: kind });
    part.style.width = `${(100 * job[kind]) / Math.max(1, job.total)}%`;
    return part;
  });
  const values = { "aria-valuenow": job.completed + job.failed, "aria-valuemax": job.total };
  return element(
    "div",
    { class: "bar", role: "progressbar", "aria-label": "Lines", ...values },
    parts,
  );
}
