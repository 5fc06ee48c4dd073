// The rows in which values are edited. What was typed is sent as it is: parsing would change 1.0 and large numbers.

const edits = document.getElementById("edits");

async function fillIn(row) {
  const [path, value] = [row.querySelector("[name=path]"), row.querySelector("[name=value]")];
  const untouched = () => !value.value || value.value === value.dataset.filled;
  if (!path.value || !untouched() || edits.closest("[data-no-values]")) return;
  const asked = path.value;
  const url = new URL(edits.dataset.values, location);
  url.searchParams.set("value_of", asked);
  const response = await fetch(url, { headers: { "HX-Request": "true" } });
  const text = response.ok ? await response.text() : "";
  if (untouched() && path.value === asked && document.activeElement !== value) value.value = value.dataset.filled = text;
}

function check(value) {
  let fault = "";
  try {
    if (value.value.trim()) JSON.parse(value.value);
  } catch {
    fault = /^\s*[[{"]/.test(value.value) ? "This is not valid JSON yet." : 'Text needs double quotes, as in "text".';
  }
  value.nextElementSibling.textContent = fault;
}

edits.addEventListener("input", ({ target }) => {
  if (target.name === "path") fillIn(target.closest(".edit-row"));
  else check(target);
});

for (const button of document.querySelectorAll("[data-add-row]")) {
  button.addEventListener("click", () => {
    const list = document.getElementById(button.dataset.addRow);
    const row = list.firstElementChild.cloneNode(true);
    for (const field of row.querySelectorAll("input, textarea")) field.value = "";
    row.querySelector(".fault")?.replaceChildren();
    list.append(row);
    row.querySelector("input").focus();
  });
}

for (const row of edits.children) fillIn(row);
