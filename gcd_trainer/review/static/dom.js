// Element builders. Strings become text nodes, so labels and file names are never parsed as HTML.

import { buildUrl } from "./api.js";

/**
 * @typedef {Node | string | null | false} Child
 *
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {() => void} [onStateChange]
 * @property {(event: KeyboardEvent) => boolean} [onKey] Returns whether it handled the key.
 */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[NoInfer<Tag>]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  return setChildren(element, ...children);
}

/**
 * @template {HTMLElement} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  parent.replaceChildren(...children.filter((child) => child !== null && child !== false));
  return parent;
}

/**
 * @param {string} className
 * @param {Child[]} children
 */
export function createBox(className, ...children) {
  return createElement("div", { className }, ...children);
}

/**
 * Show `key` on a button or link. Pressing that key clicks it.
 * @template {HTMLElement} Control
 * @param {Control} control
 * @param {string} key
 */
export function bindKey(control, key) {
  if (!key) return control;
  control.dataset.key = key;
  control.append(createElement("kbd", { ariaHidden: "true" }, key === "Enter" ? "↵" : key.toUpperCase()));
  return control;
}

/**
 * @param {string} text
 * @param {string} key
 * @param {() => unknown} onclick
 * @param {Partial<HTMLButtonElement>} [properties]
 */
export function createButton(text, key, onclick, properties) {
  const label = createElement("span", {}, text);
  return bindKey(createElement("button", { type: "button", onclick, ...properties }, label), key);
}

/**
 * @param {string} view
 * @param {Record<string, string>} [parameters]
 */
export function buildRoute(view, parameters) {
  return `#${new URLSearchParams({ view, ...parameters })}`;
}

/**
 * @param {number} row
 * @param {"thumbnail" | "photo"} [size]
 */
export function createImage(row, size = "thumbnail") {
  const image = createElement("img", { loading: "lazy", alt: "", draggable: false, src: buildUrl(`${size}/${row}`) });
  image.onerror = () => image.replaceWith(createBox("missing", "Photo missing or unreadable"));
  return image;
}

/**
 * @param {number} value
 * @param {number} max
 */
export function createProgress(value, max) {
  return createElement("progress", { max: max || 1, value });
}

/**
 * Open a modal dialog that removes itself when closed.
 * @param {string} className
 * @param {Child[]} children
 */
export function openDialog(className, ...children) {
  const dialog = createElement("dialog", { className }, ...children);
  dialog.setAttribute("closedby", "any");
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} fraction */
export function formatPercent(fraction) {
  return `${Math.floor(100 * fraction + 1e-9)}%`;
}
