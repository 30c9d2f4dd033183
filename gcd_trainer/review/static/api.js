// Requests to the local server, and the state that it last reported.

/**
 * @typedef {object} Cluster
 * @property {string} name
 * @property {number} size
 * @property {number} confirmed
 * @property {boolean} isNew
 * @property {number[]} typical
 * @property {string | null} nearest
 * @property {string[]} guesses
 *
 * @typedef {object} Accuracy
 * @property {number} checked
 * @property {number} correct
 * @property {number} estimate
 * @property {number} low
 * @property {number} high
 * @property {boolean} isCurrent
 *
 * @typedef {object} State
 * @property {number} revision
 * @property {string} title
 * @property {number} total
 * @property {number} confirmed
 * @property {string | null} undo
 * @property {string | null} redo
 * @property {Record<string, number>} counts
 * @property {Cluster[]} clusters
 * @property {{source: string, target: string}[]} merges
 * @property {Accuracy | null} accuracy
 * @property {{text: string, action: string, view: string}} next
 *
 * @typedef {object} Photos Parallel arrays, with one entry for each photo or burst.
 * @property {number[]} rows
 * @property {number[]} burstSizes
 * @property {number[]} confidence
 * @property {boolean[]} confirmed
 * @property {(string | null)[]} names
 *
 * @typedef {object} Details
 * @property {string} file
 * @property {string | null} name
 * @property {number} burstSize
 * @property {{name: string, probability: number, examples: number[]}[]} likely
 */

const token = new URLSearchParams(location.search).get("token") ?? "";
const errorBanner = /** @type {HTMLElement} */ (document.getElementById("error"));
const OFFLINE_MESSAGE =
  "The server has stopped, so further answers cannot be saved. Your earlier ones are. Run gcd-review again to go on.";

/** @type {State} */
export let state;
export const stateEvents = new EventTarget();

/** @type {Promise<unknown>} */
let lastEdit = Promise.resolve();

/** An error that the banner already shows. */
export class ReportedError extends Error {}

/**
 * @param {string} path
 * @param {Record<string, string>} [parameters]
 */
export function buildUrl(path, parameters) {
  return `${path}?${new URLSearchParams({ ...parameters, token })}`;
}

/**
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function request(path, body) {
  const options = { method: "POST", body: JSON.stringify(body ?? {}) };
  const response = await fetch(buildUrl(`api/${path}`), options).catch(() => null);
  if (response?.ok) return response.json();
  errorBanner.textContent = response && response.status !== 403 ? await response.text() : OFFLINE_MESSAGE;
  errorBanner.hidden = false;
  throw new ReportedError();
}

/** @param {State} next */
function setState(next) {
  if (state && next.revision <= state.revision) return;
  state = next;
  stateEvents.dispatchEvent(new Event("change"));
}

/** Pick up edits from other tabs, and detect a stopped server. */
export async function refreshState() {
  const { revision } = await request("revision");
  if (revision !== state?.revision) setState(await request("state"));
  if (errorBanner.textContent === OFFLINE_MESSAGE) hideError();
}

export function hideError() {
  errorBanner.hidden = true;
}

/**
 * Send an edit after all earlier ones. It is on disk when the promise resolves.
 * @param {{action: string} & Record<string, unknown>} body
 */
export function sendEdit(body) {
  hideError(); // now and not on success, which would hide the failure of an edit that is queued before this one
  const edit = lastEdit.then(async () => {
    setState(await request("edit", { ...body, revision: state.revision }));
    stateEvents.dispatchEvent(new CustomEvent("saved", { detail: body.action }));
  });
  lastEdit = edit.catch(() => {});
  return edit;
}
