// Draws what each device ran: one strip for the device, and a row for each deployment on it.

import { byId, element, name, svg } from "./dom.js";
import { CLASSES, counted, deploymentName, duration } from "./format.js";
import { className, cutsIn, mergeTurns } from "./turns.js";

/** A strip is this many units wide, whatever its width on the screen. */
const UNITS = 2000;
const TICKS = { 2: 4, 10: 5, 60: 6 };

let latest = [];
let frozen = null;
let hasUpstream = false;

export function showTimeline(data, lookback) {
  const deployed = new Set(data.deployments.map((each) => each.tag));
  // An idle deployment has a row too, so that the page stays put when its work starts.
  latest = mergeTurns(data, lookback).map((device) => ({
    ...device,
    tags: device.tags.filter((tag) => deployed.has(tag)),
  }));
  hasUpstream = data.upstream_models.length > 0;
  if (!frozen) draw();
}

function draw() {
  const span = Number(byId("span").querySelector(":checked").value);
  const devices = frozen ?? latest;
  const parts = devices.map((device) => deviceView(device, span));
  byId("devices").replaceChildren(...(devices.length ? [...parts, axis(span)] : [noDevices()]));
}

function noDevices() {
  const option = element("code", 'device="cpu"');
  const text = "Nothing takes turns on a device. Served models do, and so do deployments with ";
  const upstream = hasUpstream && " An upstream engine's devices cannot be seen from here.";
  return element("p.empty", text, option, ".", upstream);
}

function deviceView(device, span) {
  const view = { from: device.now - span, span };
  const turns = device.turns.filter((turn) => turn.end > view.from);
  const cuts = cutsIn(device.turns).filter((turn) => turn.start > view.from);
  const tags = [...new Set([...device.tags, ...device.turns.map((turn) => turn.tag)])];
  tags.sort((a, b) => deploymentName(a).localeCompare(deploymentName(b)));

  const whole = strip(turns, view);
  if (device.knownFrom > view.from) whole.append(unrecorded(place(device.knownFrom, view)));
  whole.append(...markers(cuts, view));
  const note = device.isSilent ? "not answering" : counted(cuts.length, "cut-in");
  const title = [element("b", name(device.name)), element("small", name(device.host))];
  const rows = tags.map((tag) => {
    const own = turns.filter((turn) => turn.tag === tag);
    return row(name(deploymentName(tag)), strip(own, view), share(own, view));
  });
  const total = [element("b", `${share(turns, view)} busy`), element("small", note)];
  const selector = device.isSilent ? "div.device.silent" : "div.device";
  return element(selector, row(title, whole, total, ".whole"), rows);
}

function row(label, track, figure, classes = "") {
  const cells = [element("div.label", label), track, element("div.figure", figure)];
  return element(`div.timeline-row${classes}`, cells);
}

/** Where an instant lies in the view, from 0 to 1. */
const place = (instant, view) => Math.min(1, Math.max(0, (instant - view.from) / view.span));

function share(turns, view) {
  const parts = turns.map((turn) => place(turn.end, view) - place(turn.start, view));
  const percent = 100 * parts.reduce((sum, part) => sum + part, 0);
  return percent > 0 && percent < 1 ? "<1%" : `${Math.round(percent)}%`;
}

function strip(turns, view) {
  const paths = CLASSES.toReversed().flatMap((kind) => {
    const own = turns.filter((turn) => className(turn) === kind);
    return own.length ? [svg(`path.${kind}`, { d: outline(own, view) })] : [];
  });
  const box = { viewBox: `0 0 ${UNITS} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  const track = element("div.track", svg("svg", box, paths));
  track.addEventListener("pointermove", (event) => describe(event, turns, view));
  return track;
}

/** Even the shortest turn gets some width, and those that then touch are drawn as one. */
function outline(turns, view) {
  const runs = [];
  for (const turn of turns) {
    const left = Math.min(UNITS - 2, Math.round(UNITS * place(turn.start, view)));
    const right = Math.max(left + 2, Math.round(UNITS * place(turn.end, view)));
    if (runs.at(-1)?.right >= left) runs.at(-1).right = right;
    else runs.push({ left, right });
  }
  return runs.map(({ left, right }) => `M${left} 0H${right}V1H${left}Z`).join("");
}

function markers(cuts, view) {
  const bestLast = cuts.toSorted((a, b) => b.rank - a.rank); // the best wins a shared place
  const byPlace = new Map(bestLast.map((turn) => [Math.round(200 * place(turn.start, view)), turn]));
  return [...byPlace.values()].map((turn) => {
    const marker = element(`i.marker.${className(turn)}`);
    marker.style.left = `${100 * place(turn.start, view)}%`;
    return marker;
  });
}

function unrecorded(width) {
  const part = element("div.unrecorded", { title: "These turns are no longer kept" });
  part.style.width = `${100 * width}%`;
  return part;
}

function describe(event, turns, view) {
  const track = event.currentTarget;
  const { left, width } = track.getBoundingClientRect();
  const at = (event.clientX - left) / width;
  const instant = view.from + view.span * at;
  const turn = turns.find((each) => each.end >= instant - view.span / width);
  track.querySelector(".tip")?.remove();
  if (!turn || turn.start > instant + view.span / width) return;
  const facts = `${className(turn)}, ${duration(turn.end - turn.start)}`;
  const tip = element("div.tip", name(deploymentName(turn.tag)), facts);
  tip.style.left = `${100 * at}%`;
  tip.style.translate = `${-100 * at}% 0`;
  track.append(tip);
}

function axis(span) {
  const ticks = Array.from({ length: TICKS[span] }, (_, n) => span - (n * span) / TICKS[span]);
  const labels = [...ticks.map((seconds) => `−${seconds} s`), frozen ? "frozen" : "now"];
  const spans = labels.map((label) => element("span", label));
  return row(null, element("div.ticks", spans), null);
}

byId("span").addEventListener("change", draw);
byId("freeze").addEventListener("click", () => {
  frozen = frozen ? null : latest;
  byId("freeze").setAttribute("aria-pressed", Boolean(frozen));
  draw();
});
