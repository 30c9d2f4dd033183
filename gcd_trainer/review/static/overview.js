// All clusters, the next step, and the merges that the model suggests.

import { sendEdit, state } from "./api.js";
import {
  bindKey,
  buildRoute,
  createBox,
  createButton,
  createElement,
  createImage,
  createProgress,
  formatCount,
  setChildren,
} from "./dom.js";

/** @returns {import("./dom.js").View} */
export function createOverview() {
  const element = createBox("overview");
  const render = () => {
    const { next, merges, clusters } = state;
    const href = buildRoute(next.view);
    const action = bindKey(createElement("a", { className: "button primary", href }, next.action), "Enter");
    setChildren(
      element,
      createBox("next", createBox("", createElement("h1", {}, "Next step"), createElement("p", {}, next.text)), action),
      createSection("Likely merges", "merges", merges.map(createMergeCard)),
      createSection("New clusters", "cards", clusters.filter((cluster) => cluster.isNew).map(createClusterCard)),
      createSection("Known classes", "cards", clusters.filter((cluster) => !cluster.isNew).map(createClusterCard)),
    );
  };
  render();
  return { element, onStateChange: render };
}

/**
 * @param {string} title
 * @param {string} className
 * @param {HTMLElement[]} cards
 */
function createSection(title, className, cards) {
  const heading = createElement("h2", {}, title, createBox("badge", String(cards.length)));
  return cards.length > 0 && createElement("section", {}, heading, createBox(className, ...cards));
}

/** @param {import("./api.js").Cluster} cluster */
function createClusterCard({ name, size, confirmed, typical, nearest, guesses }) {
  const status = confirmed === size ? "✓ all confirmed" : `${confirmed.toLocaleString("en")} confirmed`;
  const hint = [
    nearest && !name.endsWith(nearest) && `near ${nearest}`,
    guesses.length && `perhaps ${guesses.slice(0, 2).join(" or ")}`,
  ]
    .filter(Boolean)
    .join(" · ");
  return createElement(
    "a",
    { className: "card", href: buildRoute("cluster", { name }) },
    createBox("strip", ...typical.map((row) => createImage(row))),
    createElement("h3", { title: name }, name),
    createElement("p", {}, `${formatCount(size, "photo")} · ${status}`),
    hint !== "" && createElement("p", { title: hint }, hint),
    createProgress(confirmed, size),
  );
}

/** @param {{source: string, target: string}} merge */
function createMergeCard({ source, target }) {
  const sides = [source, target].map((name) => {
    const typical = state.clusters.find((cluster) => cluster.name === name)?.typical ?? [];
    const strip = createBox("strip", ...typical.map((row) => createImage(row)));
    return createElement(
      "a",
      { href: buildRoute("cluster", { name }) },
      strip,
      createElement("h3", { title: name }, name),
    );
  });
  return createBox(
    "card merge",
    ...sides,
    createButton("Same class: merge", "", () => sendEdit({ action: "rename", source, name: target })),
    createButton("Different: dismiss", "", () => sendEdit({ action: "dismiss", source, name: target })),
  );
}
