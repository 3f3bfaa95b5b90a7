// Builds elements. Text only ever becomes a text node or an attribute's value, never markup.

export const byId = (id) => document.getElementById(id);

/** `element("li", {class: "a"}, "text", child)`. Children that are null or false are left out. */
export function element(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A user-chosen name. It may be cut short, and cannot reverse the text around it. */
export const name = (text) => element("bdi", { class: "name", title: text }, text);

const shown = new WeakMap();

/** Rebuilds the children only if `state` has changed, so that a reader's selection survives. */
export function show(parent, state, build) {
  const key = JSON.stringify(state);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  parent.replaceChildren(...[build(state)].flat());
}

/** Gives a select its options, as pairs of value and text, and keeps what was chosen. */
export function setOptions(select, options) {
  const chosen = select.value;
  show(select, options, () =>
    options.map(([value, text]) => new Option(text, value, false, `${value}` === chosen)),
  );
}

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}
