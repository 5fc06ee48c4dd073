// Draws the graph that the page carries as JSON. dagre places the nodes.

const TERMINALS = { __start__: "start", __end__: "end" };
const SIGNS = { failed: "✕ ", waiting: "? ", due: "… " };

function svg(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

function curve(points) {
  const [first, ...rest] = points;
  const last = rest.pop();
  const bends = rest.map((point, n) => {
    const next = rest[n + 1] ?? last;
    const end = next === last ? last : { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 };
    return `Q${point.x} ${point.y} ${end.x} ${end.y}`;
  });
  return `M${first.x} ${first.y}${bends.join("") || `L${last.x} ${last.y}`}`;
}

function drawGraph() {
  const data = document.getElementById("drawing");
  if (!data) return;
  const { nodes, edges, from_code: fromCode } = JSON.parse(data.textContent);
  const layout = new dagre.graphlib.Graph().setGraph({ ranksep: 24, nodesep: 14, edgesep: 12, marginx: 4, marginy: 4 });
  // Nodes go by number: a name such as `constructor` would trip the library's plain objects.
  const numbers = new Map(nodes.map((node, n) => [node.id, `n${n}`]));
  for (const node of nodes) {
    const name = Object.hasOwn(TERMINALS, node.id) ? TERMINALS[node.id] : node.id;
    node.label = (SIGNS[node.state] ?? "") + (name.length > 22 ? `${name.slice(0, 10)}…${name.slice(-11)}` : name);
    layout.setNode(numbers.get(node.id), Object.assign(node, { width: node.label.length * 7.5 + 20, height: 26 }));
  }
  for (const edge of edges) layout.setEdge(numbers.get(edge.from), numbers.get(edge.to), edge);
  dagre.layout(layout);

  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" };
  const lines = edges.map((edge) => {
    const attributes = { d: curve(edge.points), class: edge.taken ? "edge taken" : "edge", "marker-end": "url(#arrow)" };
    return svg("path", attributes, svg("title", {}, `${edge.from} → ${edge.to}: taken ${edge.taken}×`));
  });
  const boxes = nodes.map(({ id, label, x, y, width, height, visited, state }) =>
    svg(
      "g",
      { class: `${visited ? "visited" : ""} ${state}`, "data-node": id },
      svg("title", {}, state ? `${id}: ${state}` : id),
      svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: Object.hasOwn(TERMINALS, id) ? 13 : 6 }),
      svg("text", { x, y }, label),
    ),
  );
  const { width, height } = layout.graph();
  const path = edges.filter((edge) => edge.taken).map((edge) => `${edge.from} to ${edge.to}`);
  const frame = { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Taken: ${path.join(", ")}` };
  const caption = Object.assign(document.createElement("p"), { className: "hint" });
  caption.textContent = fromCode ? "From today's code. Solid edges were taken." : "From the steps that were taken.";
  const drawing = svg("svg", frame, svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })), ...lines, ...boxes);
  document.getElementById("graph").replaceChildren(drawing, caption);
  document.getElementById("graph-card").hidden = false;
  markGraph();
}

function markGraph() {
  const selected = document.querySelector("[data-nodes]")?.dataset.nodes.split("|") ?? [];
  for (const box of document.querySelectorAll("[data-node]")) {
    box.classList.toggle("selected", selected.includes(box.dataset.node));
  }
}
