// Stepping through a thread. The server renders everything; this keeps the URL and the selection in step.

const rows = () => [...document.querySelectorAll(".step")];
const selectedRow = () => document.querySelector(".step[aria-current]");
let afterPaging = null;

function reveal(row) {
  for (let fold = row.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  const list = document.getElementById("steps");
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    list.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}

function move(by) {
  const all = rows().filter((row) => !row.closest(".subgraph:not([open])"));
  const at = all.indexOf(selectedRow());
  const row = at < 0 ? all.at(by > 0 ? 0 : -1) : all[at + by];
  const paging = document.getElementById(by > 0 ? "newer" : "older");
  if (row) return row.click();
  afterPaging = paging && (() => move(by));
  paging?.click();
}

function nextError() {
  const errors = rows().filter((row) => row.classList.contains("erred"));
  const later = errors.find((row) => selectedRow()?.compareDocumentPosition(row) & Node.DOCUMENT_POSITION_FOLLOWING);
  const filter = document.getElementById("only-errors");
  if (later) return later.click();
  if (document.querySelector("#older, #newer") && !filter.hasAttribute("aria-current")) {
    afterPaging = nextError; // the rest of the thread is not on this page
    return filter.click();
  }
  return errors.length ? errors[0].click() : site.toast("No step has an error.");
}

Object.assign(site.keys, {
  j: () => move(1),
  k: () => move(-1),
  e: nextError,
  s: () => document.getElementById("search").focus(),
  f: () => document.getElementById("fork")?.click(),
});
for (const number of [1, 2, 3, 4, 5, 6, 7]) {
  site.keys[number] = () => document.querySelector(`.tabs a:nth-child(${number})`)?.click();
}

// A link was made for the view as it was then. `data-keep` names what it takes from the view as it is now.
document.addEventListener("htmx:configRequest", ({ detail }) => {
  const kept = detail.elt.closest("[data-keep]")?.dataset.keep;
  if (!kept) return;
  const [url, now] = [new URL(detail.path, location), new URLSearchParams(location.search)];
  for (const name of kept.split(" ")) {
    if (now.get(name)) url.searchParams.set(name, now.get(name));
    else url.searchParams.delete(name);
  }
  detail.path = url.pathname + url.search;
});

let latestRequest = null;
let shownRow = null; // the row whose step the panel shows, while another one is on its way
let hadFocus = false;
document.addEventListener("htmx:beforeRequest", ({ detail }) => {
  if (detail.target.id !== "detail") return;
  latestRequest = detail.xhr;
  detail.target.setAttribute("aria-busy", "true");
  if (detail.elt.matches(".step")) {
    shownRow ??= selectedRow();
    selectedRow()?.removeAttribute("aria-current");
    detail.elt.setAttribute("aria-current", "step");
    reveal(detail.elt);
    document.getElementById("pulse")?.matches("[hx-get*='follow=']") && stopFollowing();
  }
});
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (detail.target.id === "detail" && detail.xhr !== latestRequest) detail.shouldSwap = false;
  else if (detail.target.matches("#detail, #timeline")) hadFocus = detail.target.contains(document.activeElement);
});
document.addEventListener("htmx:afterRequest", ({ detail }) => {
  if (detail.xhr !== latestRequest) return;
  document.getElementById("detail").removeAttribute("aria-busy");
  if (!detail.xhr.status && detail.elt.matches(".step")) {
    detail.elt.removeAttribute("aria-current");
    shownRow?.setAttribute("aria-current", "step");
  }
  shownRow = null;
});

function stopFollowing() {
  document.getElementById("pulse").remove();
  site.toast("Stopped following, to stay on this step.");
}

function showSelection() {
  const list = document.getElementById("steps");
  if (selectedRow()) reveal(selectedRow());
  else if (document.getElementById("search")?.value && rows().length) rows().at(-1).click();
  else if (list) list.scrollTop = list.scrollHeight;
}

// A running fork shows its latest step, and a failed one its traceback.
function showProgress() {
  const list = document.getElementById("progress");
  const latest = list?.querySelector(".working") ?? list?.querySelector("details[open]")?.closest("tr");
  if (latest) list.scrollTop += latest.getBoundingClientRect().top - list.getBoundingClientRect().top - 40;
}

document.addEventListener("htmx:afterSettle", ({ target }) => {
  if (target.closest("#progress") && !target.closest("details:not([hx-trigger=load])")) showProgress();
  if (target.id === "timeline") {
    const pending = afterPaging;
    afterPaging = null;
    showSelection();
    pending?.();
  }
  if (hadFocus && target.matches("#detail, #timeline") && document.activeElement === document.body) {
    target.querySelector("nav [aria-current]")?.focus({ preventScroll: true });
  }
  if (target.id === "findings") drawGraph();
  markGraph();
});
document.addEventListener("DOMContentLoaded", () => setTimeout(showSelection)); // once htmx has the rows
drawGraph();
