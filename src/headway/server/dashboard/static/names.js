// The deployments' names, by the tags that stand for them in the data, and the nodes'.

import { name } from "./dom.js";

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
