// A dialog that chooses a class by type-ahead.

import { state } from "./api.js";
import { createBox, createElement, createImage, openDialog, setChildren } from "./dom.js";

const MAX_OPTIONS = 8;

/** @typedef {{name: string, isNewClass: boolean}} Choice */

/**
 * @param {string} title
 * @param {object} options
 * @param {string[] | Promise<string[]>} [options.first] Names to list first. They need not be classes yet.
 * @param {string} [options.omit]
 * @param {boolean} [options.allowsNew]
 * @param {boolean} [options.prefersNew] Put the typed name before the classes that start with it.
 * @returns {Promise<Choice | null>}
 */
export function pickClass(title, { first = [], omit, allowsNew = true, prefersNew = false }) {
  const { promise, resolve } = Promise.withResolvers();
  const clusters = new Map(state.clusters.map((cluster) => [cluster.name, cluster]));
  const listNames = (/** @type {string[]} */ leading) =>
    [...new Set([...leading, ...clusters.keys()])].filter((name) => name !== omit);
  let names = listNames([]);
  const input = createElement("input", { placeholder: "Type a name", ariaLabel: title, maxLength: 200 });
  const list = createElement("div", { role: "listbox" });
  const dialog = openDialog("picker", createElement("h2", {}, title), input, list);
  /** @type {string[]} */
  let options = [];
  let activeIndex = 0;

  /** @param {string} name */
  function selectOption(name) {
    resolve({ name, isNewClass: !clusters.has(name) });
    dialog.close();
  }

  function render() {
    const typed = input.value.trim();
    const query = typed.toLowerCase();
    const exact = names.find((name) => clusters.has(name) && name.toLowerCase() === query);
    const matches = names.filter((name) => name.toLowerCase() !== query && name.toLowerCase().includes(query));
    // Enter takes the first option, so only a class that starts with the typed text may come before that text.
    const completes = (/** @type {string} */ name) =>
      !typed || (!exact && !prefersNew && clusters.has(name) && name.toLowerCase().startsWith(query));
    const own = exact ? [exact] : typed && allowsNew ? [typed] : [];
    options = [
      ...matches.filter(completes).slice(0, MAX_OPTIONS),
      ...own,
      ...matches.filter((name) => !completes(name)),
    ].slice(0, MAX_OPTIONS + 1);
    activeIndex = Math.max(Math.min(activeIndex, options.length - 1), 0);
    setChildren(list, ...options.map(createOption));
  }

  /**
   * @param {string} name
   * @param {number} index
   */
  function createOption(name, index) {
    const examples = clusters.get(name)?.typical.slice(0, 3);
    return createElement(
      "div",
      { role: "option", ariaSelected: String(index === activeIndex), onclick: () => selectOption(name) },
      createElement("span", {}, name),
      examples ? createBox("strip", ...examples.map((row) => createImage(row))) : createBox("badge", "new name"),
    );
  }

  input.oninput = () => {
    activeIndex = 0;
    render();
  };
  input.onkeydown = (event) => {
    const option = options[activeIndex];
    if (event.key === "Enter" && option && !event.isComposing) selectOption(option);
    else if (event.key === "ArrowDown") activeIndex += 1;
    else if (event.key === "ArrowUp") activeIndex -= 1;
    else return;
    event.preventDefault();
    event.stopPropagation();
    render();
  };
  dialog.addEventListener("close", () => resolve(null));
  // The dialog is open before these arrive, or the letters of a name would run as shortcuts.
  Promise.resolve(first).then((leading) => {
    if (input.value) return;
    names = listNames(leading);
    render();
  });
  return promise;
}
