// One photo at a time beside its likeliest classes: the model's questions, and the spot check.

import { request, sendEdit, state } from "./api.js";
import {
  bindKey,
  buildRoute,
  createBox,
  createButton,
  createElement,
  createImage,
  formatPercent,
  setChildren,
} from "./dom.js";
import { enlargePhoto } from "./photos.js";
import { pickClass } from "./picker.js";

const OPTION_COUNT = 4;
const NUMBERED_NAME = /^(cluster|new) \d/;

/**
 * @param {boolean} isSpotCheck
 * @returns {Promise<import("./dom.js").View>}
 */
export async function createQuestionView(isSpotCheck) {
  const element = createBox("question");
  /** @type {number[]} */
  const skipped = [];

  async function render() {
    const { row } = await request("question", { isSpotCheck, skipped });
    const hint = isSpotCheck
      ? describeAccuracy()
      : "These answers teach the model most. Each spreads to the photos like it.";
    const heading = createBox(
      "heading",
      createElement("h1", {}, isSpotCheck ? "Spot check" : "Which class is this?"),
      createElement("p", {}, hint),
    );
    if (row === null) {
      element.inert = false;
      const link = createElement("a", { href: buildRoute("export") }, "Export the labels");
      setChildren(
        element,
        createElement("header", {}, heading),
        createBox("empty", "No unanswered photo is left. ", link),
      );
      return;
    }
    /** @type {import("./api.js").Details} */
    const { file, name, likely, burstSize } = await request("details", { rows: [row] });
    const cluster = state.clusters.find((other) => other.name === name);

    /** @param {{action: string} & Record<string, unknown>} edit */
    async function submitAnswer(edit) {
      element.inert = true; // a second key press must not answer the same photo again
      await sendEdit({ ...edit, rows: [row], isSpotCheck }).catch(() => {
        element.inert = false;
      });
    }

    async function pickOther() {
      const first = [...likely.map((entry) => entry.name), ...(cluster?.guesses ?? [])];
      const choice = await pickClass("Class of this photo", { first });
      if (choice) await submitAnswer({ action: "label", ...choice });
    }

    const options = likely.slice(0, OPTION_COUNT).map((entry, index) => {
      const note = index === 0 && isSpotCheck ? "current label" : formatPercent(entry.probability);
      // Confirming a number would keep later answers from naming the cluster.
      const needsName = !isSpotCheck && entry.name === name && !cluster?.confirmed && NUMBERED_NAME.test(entry.name);
      const button = createElement(
        "button",
        {
          className: "option",
          onclick: needsName ? pickOther : () => submitAnswer({ action: "label", name: entry.name }),
        },
        createBox("", createElement("h3", {}, entry.name), createElement("p", {}, note)),
        createBox("strip", ...entry.examples.map((example) => createImage(example))),
      );
      return bindKey(button, String(index + 1));
    });
    const caption = createElement(
      "figcaption",
      {},
      burstSize > 1 ? `${file} and ${burstSize - 1} near-duplicates` : file,
    );
    const photo = createElement("figure", { onclick: () => enlargePhoto(row) }, createImage(row, "photo"), caption);
    photo.dataset.row = String(row);
    const skip = () => skipped.push(row) && render();
    const buttons = createBox(
      "row",
      createButton("Type a name…", "m", pickOther, { className: cluster?.confirmed ? "" : "primary" }),
      createButton(`Not “${name}”`, "x", () => submitAnswer({ action: "exclude", name }), { className: "likely" }),
      createButton("Junk", "j", () => submitAnswer({ action: "junk" })),
      // Skipping the hard photos would bias a spot check.
      !isSpotCheck && createButton("Skip", "n", skip),
    );
    setChildren(
      element,
      createElement("header", {}, heading),
      createBox("split", photo, createBox("options", ...options, buttons)),
    );
    element.inert = false;
  }

  await render();
  return { element, onStateChange: render };
}

function describeAccuracy() {
  const { accuracy } = state;
  if (!accuracy?.isCurrent)
    return "Answer about 30 random unconfirmed photos in a row to measure how good the labels are.";
  const { correct, checked, estimate, low, high } = accuracy;
  const interval = `${formatPercent(low)} to ${formatPercent(high)}`;
  return `${correct} of ${checked} were right. About ${formatPercent(estimate)} of all labels are right (95% interval: ${interval}).`;
}
