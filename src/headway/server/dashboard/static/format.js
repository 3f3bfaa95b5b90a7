// Formats numbers, times, priority classes, and the names of deployments and nodes.

import { name } from "./dom.js";

/** The best first. The server numbers them from -1. */
export const CLASSES = ["interactive", "normal", "bulk"];

export const number = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });

export const counted = (n, noun, plural = `${noun}s`) => `${number(n)} ${n === 1 ? noun : plural}`;

/** From seconds since the epoch, in the reader's time zone. */
export const timestamp = (seconds) =>
  new Date(1000 * seconds).toLocaleString("en", {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hourCycle: "h23",
  });

export function duration(seconds) {
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  if (seconds < 100) return `${number(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return `${number(seconds / 3600)} h`;
}

const deployments = new Map(); // also those that have gone, whose turns are still shown

export function learnNames(current) {
  for (const each of current) deployments.set(each.tag, each);
}

export function deploymentName(tag) {
  const found = deployments.get(tag);
  if (!found) return "a deleted deployment";
  const twins = [...deployments.values()].filter((each) => each.name === found.name);
  return twins.length > 1 ? `${found.name} (${found.app})` : found.name;
}

/** Ray's ids of nodes are long, and their starts tell them apart. */
export function nodeName(node) {
  const shown = name(node ?? "no node yet");
  if (/^[0-9a-f]{32,}$/.test(node)) shown.textContent = node.slice(0, 8);
  return shown;
}
