// A scrolling grid with a selection and a keyboard cursor. Only the cells near the viewport exist.

import { createBox, createElement } from "./dom.js";

const MIN_CELL_PIXELS = 132;
const OVERSCAN_ROWS = 2;
const MAX_SCROLL_PIXELS = 30_000_000; // browsers limit an element's height

export class Grid {
  /** @type {Set<number>} */
  selection = new Set();
  cursor = 0;
  #anchor = 0;
  #count = 0;
  #columnCount = 1;
  #rowHeight = MIN_CELL_PIXELS;
  /** @type {Map<number, HTMLElement>} */
  #cells = new Map();
  #content = createBox("grid-content");
  #fillCell;
  #onSelect;

  /**
   * @param {(cell: HTMLElement, index: number) => void} fillCell Called for a new cell, and again by `refill`.
   * @param {() => void} onSelect
   */
  constructor(fillCell, onSelect) {
    this.#fillCell = fillCell;
    this.#onSelect = onSelect;
    const properties = { className: "grid", tabIndex: 0, role: "listbox", ariaMultiSelectable: "true" };
    this.element = createElement("div", { ...properties, ariaLabel: "Photos" }, this.#content);
    this.element.onscroll = () => this.#render();
    new ResizeObserver(() => this.#layOut()).observe(this.element);
  }

  /** @param {number} count */
  reset(count) {
    this.#count = count;
    this.cursor = this.#anchor = this.element.scrollTop = 0;
    this.#cells.clear();
    this.#content.replaceChildren();
    this.#layOut();
    this.select([]);
  }

  refill() {
    for (const [index, cell] of this.#cells) this.#fillCell(cell, index);
  }

  /** @param {Iterable<number>} indices */
  select(indices) {
    this.selection = new Set(indices);
    this.#render();
    this.#onSelect();
  }

  /** Return the selection or, without one, the cell under the cursor. */
  getTargets() {
    return this.selection.size ? [...this.selection] : this.#count ? [this.cursor] : [];
  }

  /** Return the cells of which at least nine tenths are on screen. */
  getVisibleIndices() {
    const { scrollTop, clientHeight } = this.element;
    const firstRow = Math.ceil(scrollTop / this.#rowHeight - 0.1);
    return this.#listRows(firstRow, Math.floor((scrollTop + clientHeight) / this.#rowHeight + 0.1));
  }

  /**
   * Scroll the cell `index` to the top row, and put the cursor on it.
   * @param {number} index
   */
  showAtTop(index) {
    this.cursor = this.#anchor = index;
    this.element.scrollTop = Math.floor(index / this.#columnCount) * this.#rowHeight;
    this.select([]);
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    const columns = this.#columnCount;
    const page = columns * Math.round(this.element.clientHeight / this.#rowHeight);
    /** @type {Record<string, number>} */
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    const step = { ...steps, PageUp: -page, PageDown: page, Home: -this.#count, End: this.#count }[event.key];
    if (!this.#count) return false;
    if (step) this.#moveCursor(step, event.shiftKey);
    else if (event.key === " " && !(event.target instanceof HTMLButtonElement)) this.#toggle(this.cursor, false);
    else if (event.key === "a") this.select(listRange(0, this.#count));
    else if (event.key === "Escape") this.select([]);
    else return false;
    return true;
  }

  /**
   * @param {number} step
   * @param {boolean} extendsSelection
   */
  #moveCursor(step, extendsSelection) {
    this.cursor = Math.max(Math.min(this.cursor + step, this.#count - 1), 0);
    const top = Math.floor(this.cursor / this.#columnCount) * this.#rowHeight;
    const { scrollTop, clientHeight } = this.element;
    this.element.scrollTop = Math.min(Math.max(scrollTop, top + this.#rowHeight - clientHeight), top);
    this.element.focus();
    if (extendsSelection) return this.#toggle(this.cursor, true);
    this.#anchor = this.cursor;
    this.select(this.selection);
  }

  /**
   * @param {number} index
   * @param {boolean} isRange Add everything from the previous click instead.
   */
  #toggle(index, isRange) {
    const range = listRange(Math.min(index, this.#anchor), Math.max(index, this.#anchor) + 1);
    this.cursor = index;
    if (!isRange) this.#anchor = index;
    this.select(isRange ? this.selection.union(new Set(range)) : this.selection.symmetricDifference(new Set([index])));
  }

  /** Fit whole rows into the viewport, so that a page has no half-visible photos. */
  #layOut() {
    const { clientWidth, clientHeight } = this.element;
    const minColumns = Math.ceil((this.#count * MIN_CELL_PIXELS) / MAX_SCROLL_PIXELS);
    this.#columnCount = Math.max(Math.floor(clientWidth / MIN_CELL_PIXELS), minColumns, 1);
    const visibleRows = Math.max(Math.round((clientHeight * this.#columnCount) / clientWidth), 1);
    this.#rowHeight = Math.floor(clientHeight / visibleRows) || MIN_CELL_PIXELS;
    const pageCount = Math.ceil(this.#count / this.#columnCount / visibleRows);
    this.#content.style.height = `${pageCount * visibleRows * this.#rowHeight}px`;
    this.#render();
  }

  /**
   * @param {number} start
   * @param {number} stop
   */
  #listRows(start, stop) {
    return listRange(Math.max(start, 0) * this.#columnCount, Math.min(stop * this.#columnCount, this.#count));
  }

  #render() {
    const { scrollTop, clientHeight } = this.element;
    const firstRow = Math.floor(scrollTop / this.#rowHeight) - OVERSCAN_ROWS;
    const indices = new Set(
      this.#listRows(firstRow, firstRow + Math.ceil(clientHeight / this.#rowHeight) + 2 * OVERSCAN_ROWS),
    );
    for (const [index, cell] of this.#cells) {
      if (indices.has(index)) continue;
      cell.remove();
      this.#cells.delete(index);
    }
    for (const index of indices) {
      const cell = this.#cells.get(index) ?? this.#createCell(index);
      cell.ariaSelected = String(this.selection.has(index));
      cell.classList.toggle("cursor", index === this.cursor);
      cell.style.width = `${100 / this.#columnCount}%`;
      cell.style.height = `${this.#rowHeight}px`;
      cell.style.translate = `${100 * (index % this.#columnCount)}% ${100 * Math.floor(index / this.#columnCount)}%`;
    }
  }

  /** @param {number} index */
  #createCell(index) {
    const cell = createElement("div", { className: "cell", role: "option" });
    cell.onclick = (event) => this.#toggle(index, event.shiftKey);
    this.#fillCell(cell, index);
    this.#cells.set(index, cell);
    return this.#content.appendChild(cell);
  }
}

/**
 * @param {number} start
 * @param {number} stop
 */
function listRange(start, stop) {
  return Array.from({ length: Math.max(stop - start, 0) }, (_, offset) => start + offset);
}
