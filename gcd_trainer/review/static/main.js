// Routing, the sidebar and the keyboard.

import { hideError, ReportedError, refreshState, sendEdit, state, stateEvents } from "./api.js";
import {
  bindKey,
  buildRoute,
  createBox,
  createButton,
  createElement,
  createProgress,
  formatPercent,
  setChildren,
} from "./dom.js";
import { createExportView } from "./export.js";
import { createOverview } from "./overview.js";
import { createPhotosView } from "./photos.js";
import { createQuestionView } from "./questions.js";

const POLL_MILLISECONDS = 2000;
const TOAST_MILLISECONDS = 2500;

/** @type {[view: string, title: string, key: string][]} */
const NAVIGATION = [
  ["overview", "Overview", "o"],
  ["questions", "Questions", "q"],
  ["doubtful", "Doubtful photos", "d"],
  ["check", "Spot check", "s"],
  ["suspects", "Suspect labels", ""],
  ["odd", "Odd photos", ""],
  ["bursts", "Bursts", ""],
  ["junk", "Junk", ""],
  ["all", "All photos", ""],
  ["export", "Export", ""],
];

const [sidebar, container, toast] = /** @type {[HTMLElement, HTMLElement, HTMLElement]} */ (
  ["sidebar", "view", "toast"].map((id) => document.getElementById(id))
);
/** @type {import("./dom.js").View | undefined} */
let currentView;
let toastTimer = 0;

function parseRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { view: parameters.get("view") ?? "overview", parameters };
}

function createView() {
  const { view, parameters } = parseRoute();
  if (view === "overview") return createOverview();
  if (view === "export") return createExportView();
  if (view === "questions" || view === "check") return createQuestionView(view === "check");
  return createPhotosView(view, parameters);
}

async function showRoute() {
  const { hash } = location;
  container.inert = true;
  const view = await Promise.resolve(createView()).finally(() => {
    container.inert = false;
  });
  if (hash !== location.hash) return;
  currentView = view;
  container.replaceChildren(view.element);
  /** @type {HTMLElement | null} */ (container.querySelector(".grid"))?.focus();
  hideError();
  renderSidebar();
}

function renderSidebar() {
  const { title, total, confirmed, counts, accuracy, undo, redo } = state;
  const links = NAVIGATION.map(([view, text, key]) => {
    const properties = { href: buildRoute(view), ariaCurrent: view === parseRoute().view ? "page" : null };
    const badge = counts[view] ? createBox("badge", counts[view].toLocaleString("en")) : null;
    return bindKey(createElement("a", properties, createElement("span", {}, text), badge), key);
  });
  const interval = accuracy && `${formatPercent(accuracy.low)} to ${formatPercent(accuracy.high)} right`;
  document.title = `Review: ${title}`;
  setChildren(
    sidebar,
    createElement("h2", { title }, title),
    createProgress(confirmed, total),
    createElement("p", {}, `${confirmed.toLocaleString("en")} of ${total.toLocaleString("en")} confirmed`),
    createElement(
      "p",
      {},
      !accuracy ? "Accuracy not checked yet" : accuracy.isCurrent ? interval : "Spot check out of date",
    ),
    createElement("nav", {}, ...links),
    createBox(
      "row",
      createButton("Undo", "z", () => sendEdit({ action: "undo" }), { disabled: !undo, title: undo ?? "" }),
      createButton("Redo", "y", () => sendEdit({ action: "redo" }), { disabled: !redo, title: redo ?? "" }),
    ),
  );
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  const { target } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  const letter = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isTyping = target instanceof HTMLInputElement || document.querySelector("dialog[open]");
  const activatesControl = letter === "Enter" && target instanceof Element && target.matches("a, button");
  if (isTyping || activatesControl || event.altKey || (hasModifier && !["a", "y", "z"].includes(letter))) return;
  const key = letter === "z" && event.shiftKey ? "y" : letter;
  const control = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (control instanceof HTMLInputElement) control.focus();
  else if (control instanceof HTMLElement) {
    // A held key must not confirm pages that nobody saw.
    if (!event.repeat && !control.hidden && !control.closest("[inert]")) control.click();
  } else if (!currentView?.onKey?.(event)) return;
  event.preventDefault();
}

/** @param {Event} event */
function showToast(event) {
  const isUndo = /** @type {CustomEvent} */ (event).detail === "undo";
  toast.textContent = isUndo ? `Undone: ${state.redo}` : `Saved: ${state.undo}`;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => {
    toast.hidden = true;
  }, TOAST_MILLISECONDS);
}

addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof ReportedError) event.preventDefault();
});
await refreshState();
stateEvents.addEventListener("saved", showToast);
stateEvents.addEventListener("change", () => {
  renderSidebar();
  currentView?.onStateChange?.();
});
addEventListener("hashchange", showRoute);
addEventListener("keydown", handleKey);
setInterval(refreshState, POLL_MILLISECONDS);
renderSidebar();
await showRoute();
