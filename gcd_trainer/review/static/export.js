// The three ways to take the labels out.

import { buildUrl, request, state } from "./api.js";
import { createBox, createButton, createElement, formatCount } from "./dom.js";

/** @returns {import("./dom.js").View} */
export function createExportView() {
  const result = createElement("p", { role: "status", className: "result" });

  /** @param {string} mode */
  async function exportDirectories(mode) {
    result.textContent = "Writing…";
    const { directory } = await request("export", { mode }).finally(() => result.replaceChildren());
    result.textContent = `Wrote ${directory}`;
  }

  const summary = createElement("p");
  const onStateChange = () => {
    const count = state.total - state.confirmed;
    summary.textContent = count
      ? `Still with the model's label: ${formatCount(count, "photo")}.`
      : "You have confirmed every photo.";
  };
  onStateChange();
  const element = createBox(
    "overview",
    createBox("heading", createElement("h1", {}, "Export"), summary),
    createCard(
      "Table",
      "Every photo with its label, its confidence, and whether you confirmed it.",
      createDownload("labels.csv"),
    ),
    createCard(
      "Folders",
      "A new folder in the run, with a subfolder for each class and no junk. Your originals are not touched.",
      createBox(
        "row",
        createButton("Create links", "", () => exportDirectories("auto")),
        createButton("Create copies", "", () => exportDirectories("copy")),
      ),
      result,
    ),
    createCard(
      "Manifest to train on",
      "Paths with the labels that you gave or confirmed, for gcd-train --data.",
      createDownload("manifest.csv"),
    ),
  );
  return { element, onStateChange };
}

/** @param {string} fileName */
function createDownload(fileName) {
  return createElement(
    "a",
    { className: "button", href: buildUrl(`download/${fileName}`), download: fileName },
    `Download ${fileName}`,
  );
}

/**
 * @param {string} title
 * @param {string} description
 * @param {HTMLElement[]} controls
 */
function createCard(title, description, ...controls) {
  return createBox("card export", createElement("h2", {}, title), createElement("p", {}, description), ...controls);
}
