// The geometry of a graph: which layer each box is in, and the arrows between boxes.

const HEAD = 6;

/** Lists of names, such that edges lead to later lists. A cycle is broken at its first name. */
export function layers(names, edges) {
  const result = [];
  const left = new Set(names);
  while (left.size) {
    const blocked = new Set(edges.filter((edge) => left.has(edge.from)).map((edge) => edge.to));
    const free = [...left].filter((each) => !blocked.has(each));
    result.push(free.length ? free : [...left].slice(0, 1));
    result.at(-1).forEach((each) => left.delete(each));
  }
  return result;
}

/** The style sheet places the boxes: side by side, or as an indented list if there is no room. */
export function drawEdges(graph) {
  const boxes = new Map([...graph.querySelectorAll(".box")].map((box) => [box.dataset.index, box]));
  const isList = getComputedStyle(graph).flexDirection === "column";
  for (const edge of graph.querySelectorAll(".edge")) {
    const [from, to] = [edge.dataset.from, edge.dataset.to].map((index) => sides(boxes.get(index)));
    const [path, head] = edge.children;
    const [x, y] = [to.left - HEAD, to.middle];
    path.setAttribute("d", isList ? elbow(from, x, y) : curve(from, x, y));
    head.setAttribute("points", `${x},${y - HEAD / 1.5} ${to.left},${y} ${x},${y + HEAD / 1.5}`);
  }
}

function sides({ offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height }) {
  return { left, right: left + width, middle: top + height / 2 };
}

function curve(from, x, y) {
  const bend = Math.max(20, (x - from.right) / 2);
  return `M${from.right} ${from.middle}C${from.right + bend} ${from.middle} ${x - bend} ${y} ${x} ${y}`;
}

function elbow(from, x, y) {
  const trunk = Math.min(from.left, x) - 12;
  return `M${from.left} ${from.middle}H${trunk}V${y}H${x}`;
}
