// The deployments' names, by the tags that stand for them in the data.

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
