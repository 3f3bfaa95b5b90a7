// The batch jobs' states and progress, with a rate from the counts that this page has seen.

import { byId, element, name, show } from "./dom.js";
import { counted, duration, number, timestamp } from "./format.js";
import { causeOf, request } from "./server.js";

const RATE_SECONDS = 60;
const FEWEST_LINES = 4; // a rate from fewer would be noise

/** By job id. A row's button is never rebuilt, so that a refresh takes no click or focus. */
const rows = new Map();
let toCancel = null;

export function forgetRates() {
  for (const row of rows.values()) row.history = [];
}

export function showJobs({ jobs, older_jobs: older, now }) {
  const ids = new Set(jobs.map((job) => job.id));
  for (const [id, row] of rows) {
    if (ids.has(id)) continue;
    row.article.remove();
    rows.delete(id);
  }
  const [list, focused] = [byId("jobs"), document.activeElement];
  jobs.forEach((job, place) => {
    if (!rows.has(job.id)) rows.set(job.id, newRow());
    const row = rows.get(job.id);
    update(row, job, now);
    if (list.children[place] !== row.article) list.insertBefore(row.article, list.children[place]);
  });
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // its row moved
  const unfinished = jobs.filter((job) => !job.ended_at).length;
  const paused = jobs.filter((job) => job.state === "paused").length;
  const counts = [
    unfinished && `${number(unfinished)} unfinished${paused ? ` (${number(paused)} paused)` : ""}`,
    jobs.length > unfinished && `${number(jobs.length - unfinished + older)} ended`,
  ];
  byId("job-counts").textContent = counts.filter(Boolean).join(" · ");
  byId("older-jobs").textContent = older
    ? `${counted(older, "older job")} can be listed at /v1/batches`
    : "";
  byId("no-jobs").hidden = jobs.length > 0;
  list.hidden = jobs.length === 0;
}

function newRow() {
  const text = element("div");
  const button = element("button", { type: "button" }, "Cancel");
  const row = { article: element("article.job", text, button), text, button, history: [] };
  button.addEventListener("click", () => askToCancel(row.job));
  return row;
}

function update(row, job, now) {
  const earlier = row.history.filter(({ at }) => at > now - RATE_SECONDS);
  const latest = { at: now, done: job.completed + job.failed };
  row.history = job.state === "in progress" ? [...earlier, latest] : [];
  row.job = job;
  row.button.hidden = !job.can_cancel;
  row.article.dataset.state = job.state;
  row.article.classList.toggle("ended", Boolean(job.ended_at));
  show(row.text, { ...job, note: progressNote(job, row.history) }, jobView);
}

function progressNote(job, history) {
  if (job.ended_at) return `ended ${timestamp(job.ended_at)}`;
  const [first, last] = [history[0], history.at(-1)];
  if (!first || last.done - first.done < FEWEST_LINES) return "";
  const rate = (last.done - first.done) / (last.at - first.at);
  const pace = rate < 1 ? `${number(60 * rate)} a minute` : `${number(rate)} a second`;
  return `${pace}, about ${duration(Math.max(1, (job.total - last.done) / rate))} left`;
}

function jobView(job) {
  return [
    element("header", title(job), element("span.status", job.state)),
    ...identity(job),
    ...(job.total > 0 ? progress(job) : []), // there is no total until the file has been checked
    ...job.reasons.map((reason) => element("p.problem.reason", reason)),
  ];
}

const title = (job) => element("b", name(job.name || job.id));

/** What tells a job from others of its name. */
function identity(job) {
  const model = job.model ? ["on", name(job.model)] : null;
  return [
    element("p.owner.quiet", "Tenant", name(job.tenant), model),
    element("p.id.quiet", { title: `Created ${timestamp(job.created_at)}` }, job.id),
  ];
}

function progress(job) {
  const counts = element(
    "span.counts",
    `${number(job.completed)} of ${number(job.total)} done`,
    job.failed > 0 && element("span.problem", `, ${number(job.failed)} failed`),
    job.unanswered > 0 && `, ${number(job.unanswered)} not answered`,
  );
  return [bar(job), element("footer", counts, element("span.quiet", job.note))];
}

function bar(job) {
  const parts = ["completed", "failed"].map((kind) => {
    const part = element(`i.${kind}`);
    part.style.width = `${(100 * job[kind]) / job.total}%`;
    return part;
  });
  const values = { "aria-valuenow": job.completed + job.failed, "aria-valuemax": job.total };
  return element("div.bar", { role: "progressbar", "aria-label": "Lines", ...values }, parts);
}

/** The list moves as jobs end, so the dialog names the job that the click landed on. */
function askToCancel(job) {
  toCancel = job;
  byId("cancel-which").replaceChildren(title(job), ...identity(job));
  byId("cancel-dialog").showModal();
}

async function cancel({ id, name: label }) {
  byId("cancel-problem").textContent = "";
  try {
    const job = await (await request(`dashboard/jobs/${id}/cancel`, { method: "POST" })).json();
    if (rows.has(id)) update(rows.get(id), job, 0);
  } catch (error) {
    byId("cancel-problem").textContent = `Cancelling ${label || id} failed: ${causeOf(error)}`;
  }
}

byId("confirm-cancel").addEventListener("click", (event) => {
  // The second click of a double click may land here, as the dialog opens under the pointer.
  if (event.detail > 1) event.preventDefault();
  else cancel(toCancel);
});
