// Opens each Edit link in the dialog, and closes that when the draft has taken the edit.

const editor = document.getElementById("editor");

document.addEventListener("click", (event) => {
  const link = event.target.closest("a.edit");
  if (!link || !editor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  htmx.ajax("GET", link.href, { source: "#editing", target: "#editing" });
});

document.addEventListener("htmx:afterSettle", ({ target }) => {
  if (target.id === "editing") {
    if (!editor.open) editor.showModal();
    target.querySelector("[name=box]")?.focus();
  } else if (target.id === "draft" && editor?.open) {
    editor.close();
    site.toast(target.children.length ? "The draft has it." : "Nothing was changed.");
  }
});

// A button of the draft is replaced by what it asks for.
document.addEventListener("htmx:afterSwap", ({ target, detail }) => {
  if (target.id === "draft" && detail.requestConfig?.verb === "post" && !editor?.open) {
    target.querySelector("summary")?.focus({ preventScroll: true });
  }
});
