// Builds elements. Text only ever becomes a text node or an attribute's value, never markup.

export const byId = (id) => document.getElementById(id);

/** `element("li.a.b", {title}, "text", child)`. Null and false children are left out. */
export const element = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");

/** A user-chosen name. It may be cut short, and cannot reverse the text around it. */
export const name = (text) => element("bdi.name", { title: text }, text);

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

/** A table with one row of titles. */
export const table = (titles, rows, caption = null) =>
  element("table", caption, element("thead", element("tr", titles)), element("tbody", rows));

function builder(namespace) {
  return (selector, ...children) => {
    const [tag, ...classes] = selector.split(".");
    const node = document.createElementNS(namespace, tag);
    if (classes.length) node.classList.add(...classes);
    const attributes = children[0]?.constructor === Object ? children.shift() : {};
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    node.append(...children.flat().filter((child) => child !== null && child !== false));
    return node;
  };
}
