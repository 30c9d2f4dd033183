// A grid of photos with its actions: a cluster, or another list such as the junk.
// The list is fixed when it is loaded. Edits change the captions only, so nothing moves under the pointer.

import { request, sendEdit, state } from "./api.js";
import {
  buildRoute,
  createBox,
  createButton,
  createElement,
  createImage,
  formatCount,
  formatPercent,
  openDialog,
  setChildren,
} from "./dom.js";
import { Grid } from "./grid.js";
import { pickClass } from "./picker.js";

const SHORTCUT_COUNT = 4;
const SUGGESTION_COUNT = 3;

/** @type {Record<string, [string, string]>} */
const HEADINGS = {
  all: ["All photos", "Filter by file name to find one."],
  doubtful: [
    "Doubtful photos",
    "The likeliest mistakes, grouped by class. Correct what is wrong, then confirm the page.",
  ],
  odd: ["Odd photos", "Blank frames, and photos that resemble no others."],
  suspects: ["Labels that look wrong", "Each keeps its label until you change it. Confirm one to clear the doubt."],
  bursts: ["Bursts and duplicates", "An answer applies to every frame. Enlarge a burst to answer its frames singly."],
  frames: ["Frames of one burst", "Here an answer applies to one frame."],
  similar: ["More like this one", "The most similar photos come first."],
  junk: ["Junk", "These are left out of the export. Move a photo to a class to bring it back."],
};

/**
 * @param {string} view
 * @param {URLSearchParams} parameters
 * @returns {Promise<import("./dom.js").View>}
 */
export async function createPhotosView(view, parameters) {
  let name = parameters.get("name") ?? "";
  const query = { view, row: Number(parameters.get("row")), order: "typical", filter: "" };
  const isCluster = view === "cluster";
  /** @type {import("./api.js").Photos} */
  let photos;
  /** @type {Promise<string[]>} */
  let likelyNames = Promise.resolve([]);
  /** @type {Set<number>} Rows that the person took out of this cluster without naming another class. */
  const rejectedRows = new Set();

  const grid = new Grid(fillCell, renderActions);
  const heading = createBox("heading");
  const actions = createBox("actions");
  const emptyNote = createBox("empty", "No photos here.");
  const getCluster = () => state.clusters.find((cluster) => cluster.name === name);
  const getRows = (/** @type {number[]} */ indices) => indices.map((index) => photos.rows[index] ?? -1);
  const isPending = (/** @type {number} */ index) =>
    (view === "suspects" || !photos.confirmed[index]) && !rejectedRows.has(photos.rows[index] ?? -1);

  /**
   * @param {HTMLElement} cell
   * @param {number} index
   */
  function fillCell(cell, index) {
    const [row = -1] = getRows([index]);
    const label = photos.names[index] ?? "junk";
    const burstSize = photos.burstSizes[index] ?? 1;
    const isConfirmed = Boolean(photos.confirmed[index]);
    const isReassigned = isCluster && label !== name && !isPending(index);
    const caption = isReassigned ? `→ ${label}` : isCluster ? "" : label;
    cell.dataset.row = String(row);
    cell.classList.toggle("reassigned", isReassigned);
    cell.onmouseenter = () => showSuggestions(cell, index);
    cell.onmouseleave = () => cell.querySelector(".suggestions")?.remove();
    cell.ondblclick = () => enlargePhoto(row);
    if (!cell.firstChild) cell.append(createImage(row));
    while (cell.childNodes.length > 1) cell.lastChild?.remove();
    cell.append(
      createBox(
        isConfirmed ? "mark confirmed" : "mark",
        isConfirmed ? "✓" : formatPercent(photos.confidence[index] ?? 0),
      ),
    );
    if (burstSize > 1) cell.append(createBox("mark burst", `×${burstSize}`));
    if (caption) cell.append(createElement("div", { className: "caption", title: caption }, caption));
  }

  /**
   * Show the likeliest other classes on a photo, so that one click corrects it.
   * @param {HTMLElement} cell
   * @param {number} index
   */
  async function showSuggestions(cell, index) {
    /** @type {import("./api.js").Details} */
    const { likely } = await request("details", { rows: getRows([index]) });
    const shownName = isCluster ? name : photos.names[index];
    const suggestions = likely
      .filter((entry) => entry.name !== shownName)
      .slice(0, SUGGESTION_COUNT)
      .map((entry) =>
        createButton(`→ ${entry.name}`, "", () => editTargets("label", { name: entry.name }, [index]), {
          title: entry.name,
          tabIndex: -1,
        }),
      );
    const box = createBox("suggestions", ...suggestions);
    box.onclick = box.ondblclick = (event) => event.stopPropagation();
    if (cell.matches(":hover") && !cell.querySelector(".suggestions")) cell.append(box);
  }

  async function load() {
    photos = await request("photos", { ...query, name });
    emptyNote.hidden = photos.rows.length > 0;
    grid.reset(photos.rows.length);
    renderHeading();
  }

  async function refreshCaptions() {
    const { rows } = photos;
    const update = await request("status", { rows });
    if (rows !== photos.rows) return;
    if (isCluster && !getCluster() && grid.element.isConnected) return location.replace(buildRoute("overview"));
    // Enter confirms the captions on screen, so one that the person may have checked must not change.
    const classNames = new Set(state.clusters.map((cluster) => cluster.name));
    for (const index of isCluster ? [] : grid.getVisibleIndices()) {
      if (photos.confirmed[index] || update.confirmed[index] || !classNames.has(photos.names[index] ?? "")) continue;
      update.names[index] = photos.names[index];
      update.confidence[index] = photos.confidence[index];
    }
    photos = { ...photos, ...update };
    grid.refill();
    renderHeading();
  }

  /**
   * Show an answer before the server has reclustered, which takes seconds for a million photos.
   * @param {string} action
   * @param {string | undefined} label
   * @param {number[]} indices
   * @returns {() => void} Shows the previous state again.
   */
  function showAnswer(action, label, indices) {
    const previous = photos;
    photos = { ...photos, names: [...photos.names], confirmed: [...photos.confirmed] };
    for (const index of action === "exclude" ? [] : indices) {
      photos.confirmed[index] = true;
      if (action !== "confirm") photos.names[index] = label ?? null;
      else if (isCluster && !previous.confirmed[index]) photos.names[index] = name;
    }
    grid.refill();
    return () => {
      if (photos.rows === previous.rows) photos = previous;
      grid.refill();
    };
  }

  /**
   * @param {string} action
   * @param {Record<string, unknown> & { name?: string }} [fields]
   */
  async function editTargets(action, fields, indices = grid.getTargets()) {
    const rows = getRows(indices);
    if (!rows.length) return;
    grid.select([]);
    grid.element.focus();
    const joinsBursts = view !== "frames" && !query.filter;
    const revertAnswer = showAnswer(action, fields?.name, indices);
    try {
      await sendEdit({ action, rows, joinsBursts, source: isCluster ? name : null, ...fields });
    } catch (error) {
      revertAnswer();
      throw error;
    }
    if (action === "exclude") for (const row of rows) rejectedRows.add(row);
    await refreshCaptions();
  }

  /** @param {number[]} indices */
  function confirmPhotos(indices, skipsAnswered = false) {
    const shown = isCluster ? indices : indices.filter((index) => photos.names[index] !== null);
    return editTargets(
      "confirm",
      { names: shown.map((index) => (isCluster ? name : photos.names[index])), skipsAnswered },
      shown,
    );
  }

  async function confirmPage() {
    const visible = grid.getVisibleIndices();
    const saving = confirmPhotos(
      visible.filter((index) => !grid.selection.has(index)),
      view !== "suspects",
    );
    const nextIndex = (visible.at(-1) ?? -1) + 1;
    const hasNextPage = view !== "doubtful" && nextIndex < photos.rows.length;
    if (hasNextPage) grid.showAtTop(nextIndex); // without waiting for the reclustering
    await saving;
    if (view === "doubtful") await load();
    else if (!hasNextPage && isCluster && !photos.rows.some((_, index) => isPending(index))) openNextCluster();
  }

  function openNextCluster() {
    const currentIndex = state.clusters.findIndex((cluster) => cluster.name === name);
    const others = [...state.clusters.slice(currentIndex + 1), ...state.clusters.slice(0, Math.max(currentIndex, 0))];
    const next = others.find((cluster) => cluster.confirmed < cluster.size);
    location.hash = next ? buildRoute("cluster", { name: next.name }) : buildRoute("overview");
  }

  async function moveTargets() {
    const count = grid.getTargets().length;
    const choice = count && (await pickClass(`Move ${formatCount(count, "photo")} to`, { first: likelyNames }));
    if (choice) await editTargets("label", choice);
  }

  /** @param {boolean} isMerge */
  async function renameOrMerge(isMerge) {
    const { nearest, guesses = [] } = getCluster() ?? {};
    const options = isMerge
      ? { first: nearest ? [nearest] : [], allowsNew: false }
      : { first: guesses, prefersNew: true };
    const choice = await pickClass(isMerge ? `Merge “${name}” into` : `Rename “${name}”`, { ...options, omit: name });
    if (!choice) return;
    await sendEdit({ action: "rename", source: name, ...choice });
    name = choice.name;
    history.replaceState(null, "", buildRoute("cluster", { name }));
    await (choice.isNewClass ? refreshCaptions() : load());
  }

  async function splitCluster() {
    await sendEdit({ action: "split", source: name });
    await load();
  }

  function renderHeading() {
    const cluster = getCluster();
    const [title, hint] = HEADINGS[view] ?? [name, "This cluster has no photos any more."];
    const progress =
      cluster && `${formatCount(cluster.size, "photo")}, ${cluster.confirmed.toLocaleString("en")} confirmed`;
    const nearest = cluster?.nearest ? ` · nearest known class: ${cluster.nearest}` : "";
    setChildren(
      heading,
      createElement("h1", { title }, title),
      createElement("p", {}, progress ? progress + nearest : hint),
    );
  }

  async function renderActions() {
    const indices = grid.getTargets();
    const rows = getRows(indices);
    const current = rows.length ? request("details", { rows: rows.slice(0, 200) }) : Promise.resolve({ likely: [] });
    const names = current.then((/** @type {import("./api.js").Details} */ details) =>
      details.likely.map((entry) => entry.name).filter((other) => other !== name),
    );
    likelyNames = names;
    const properties = { disabled: !rows.length };
    const [row = -1] = getRows([grid.cursor]);
    // A number key may be pressed before the names arrive, and the cursor may move meanwhile.
    const shortcuts = Array.from({ length: SHORTCUT_COUNT }, (_, index) => {
      const move = async () => {
        const target = (await names)[index];
        if (target) await editTargets("label", { name: target }, indices);
      };
      const button = createButton("…", String(index + 1), move, { ...properties, className: "likely" });
      names.then((list) => {
        button.hidden = index >= list.length;
        button.title = list[index] ?? "";
        button.querySelector("span")?.replaceChildren(button.title);
      });
      return button;
    });
    const size = grid.selection.size;
    setChildren(
      actions,
      createBox(
        "row",
        createElement("b", {}, size ? `Move ${size.toLocaleString("en")} selected to` : "Move to"),
        ...shortcuts,
        createButton("Other…", "m", moveTargets, properties),
      ),
      createBox(
        "row",
        createButton("Confirm", "c", () => confirmPhotos(indices, isCluster), properties),
        isCluster && createButton("Not this class", "x", () => editTargets("exclude", { name }), properties),
        createButton("Junk", "j", () => editTargets("junk"), properties),
        createButton("Enlarge", "e", () => enlargePhoto(row), properties),
        createButton(
          "More like this",
          "l",
          () => location.assign(buildRoute("similar", { row: String(row) })),
          properties,
        ),
        view !== "junk" &&
          createButton("Confirm the rest of this page", "Enter", confirmPage, {
            ...properties,
            className: "primary end",
          }),
      ),
    );
  }

  const filter = createElement("input", {
    type: "search",
    placeholder: "File name  /",
    ariaLabel: "Filter by file name",
  });
  filter.dataset.key = "/";
  filter.oninput = () => {
    query.filter = filter.value;
    load();
  };
  filter.onkeydown = (event) => {
    if (event.key === "Enter") grid.element.focus();
  };
  const orderButton = createButton("Typical first", "t", () => {
    query.order = query.order === "typical" ? "doubt" : "typical";
    orderButton.querySelector("span")?.replaceChildren(query.order === "typical" ? "Typical first" : "Doubtful first");
    return load();
  });
  const clusterButtons = [
    orderButton,
    createButton("Rename", "r", () => renameOrMerge(false)),
    createButton("Merge", "g", () => renameOrMerge(true)),
    createButton("Split", "p", splitCluster),
    createButton("Next", "n", openNextCluster),
  ];
  const header = createElement("header", {}, heading, filter, ...(isCluster ? clusterButtons : []));
  // A button that kept the focus would take the next Enter, which is for confirming the page.
  for (const button of clusterButtons) button.addEventListener("click", () => grid.element.focus(), { capture: true });
  await load();
  return {
    element: createBox("photos", header, emptyNote, grid.element, actions),
    onStateChange: refreshCaptions,
    onKey: (event) => grid.handleKey(event),
  };
}

/** @param {number} row */
export async function enlargePhoto(row) {
  /** @type {import("./api.js").Details} */
  const { file, name, burstSize } = await request("details", { rows: [row] });
  const href = buildRoute("frames", { row: String(row) });
  const link = burstSize > 1 && createElement("a", { href }, `Show all ${burstSize} frames`);
  const dialog = openDialog(
    "lightbox",
    createImage(row, "photo"),
    createElement("p", {}, `${file} · ${name ?? "junk"} `, link),
  );
  dialog.onclick = () => dialog.close();
}
