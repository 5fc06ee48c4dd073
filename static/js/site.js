// What every page shares: keys, preferences, and the manners of background requests.

const site = {
  keys: {},
  toast(text) {
    const box = document.getElementById("toast");
    box.textContent = text;
    clearTimeout(site.toastTimer);
    site.toastTimer = setTimeout(() => (box.textContent = ""), 3000);
  },
};

function showTimes(root) {
  const local = localStorage.getItem("clock") === "local";
  const zone = { dateStyle: "short", timeStyle: "long", timeZone: local ? undefined : "UTC" };
  for (const time of root.querySelectorAll("time")) {
    const text = new Date(time.dateTime).toLocaleString("sv-SE", zone); // that locale writes ISO dates
    time[time.classList.contains("moment") ? "textContent" : "title"] = text;
  }
}

const toggles = {
  clock() {
    const local = localStorage.getItem("clock") !== "local";
    localStorage.setItem("clock", local ? "local" : "utc");
    showTimes(document);
    site.toast(local ? "Times are local." : "Times are in UTC.");
  },
  theme() {
    const now = document.documentElement.dataset.theme;
    const dark = now ? now === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.setItem("theme", (document.documentElement.dataset.theme = dark ? "light" : "dark"));
  },
};

Object.assign(site.keys, {
  "/": () => document.getElementById("find")?.focus(),
  "?": () => document.getElementById("help").showModal(),
  u: toggles.clock,
  t: toggles.theme,
});

document.addEventListener("keydown", (event) => {
  const typing = event.target.closest("input, textarea, select");
  if (event.key === "Escape") {
    typing?.blur();
    for (const menu of document.querySelectorAll(".menu[open]")) menu.open = false;
  } else if (!typing && !event.ctrlKey && !event.metaKey && !event.altKey && site.keys[event.key]) {
    event.preventDefault();
    site.keys[event.key]();
  }
});

document.addEventListener("click", async ({ target }) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
  const { toggle, help, fill, copy, print } = target.closest("button")?.dataset ?? {};
  if (toggle) toggles[toggle]();
  if (help !== undefined) site.keys["?"]();
  if (print !== undefined) window.print();
  if (fill) document.getElementById(fill).value = target.value;
  if (copy) {
    try {
      await navigator.clipboard.writeText(copy);
      site.toast(`Copied ${copy}`);
    } catch {
      prompt("Copy the path:", copy); // the clipboard needs HTTPS or localhost
    }
  }
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// Back puts what was last typed into the boxes, but the list is that of the address. So filters follow the address.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted && performance.getEntriesByType("navigation")[0]?.type === "navigate") return;
  const filters = document.querySelectorAll('form:is(.filters, .row, [role="search"]):not([method])');
  setTimeout(() => filters.forEach((form) => form.reset())); // a browser may fill the boxes after this event
});

// A poll neither runs in a hidden tab, nor shows its errors, nor replaces what someone is using.
document.addEventListener("htmx:beforeRequest", (event) => {
  const polls = event.detail.elt.getAttribute("hx-trigger")?.startsWith("every");
  if (polls && document.hidden) event.preventDefault();
});
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (!("quiet" in detail.requestConfig.elt.dataset)) return;
  const selection = getSelection();
  const selecting = !selection.isCollapsed && detail.target.contains(selection.anchorNode);
  const focused = detail.target.querySelector(":focus-visible, :active");
  if (detail.xhr.status >= 400 || selecting || focused) detail.shouldSwap = false;
});
document.addEventListener("htmx:sendError", () => site.toast("agentdebug does not answer. Is it still running?"));
document.addEventListener("htmx:load", ({ target }) => showTimes(target));
