// @ts-check
// Swaps the server's pages into the document and refreshes them. The server has escaped all text in them.

const REFRESH_MILLISECONDS = 1500;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
const find = /** @type {HTMLInputElement} */ (document.getElementById("find"));
const errorBanner = /** @type {HTMLElement} */ (document.getElementById("error"));

/** These count requests, so that the response to an older request can be dropped. */
let pageRequest = 0;
let dialogRequest = 0;
let timer = 0;
let showsAll = false;
/** @type {string | undefined} */
let shownCluster;

/** The server gave no clear answer, so the request may or may not have been carried out. */
class UnknownOutcome extends Error {}

/** @returns {string} `NAMESPACE/NAME`, or an empty string on the list of Clusters. */
function currentCluster() {
  return /^#\/([\w-]+\/\w[\w.-]*)$/.exec(location.hash)?.[1] ?? "";
}

/**
 * @param {string} path
 * @param {string} [body] Makes it a POST.
 * @returns {Promise<string>}
 */
async function send(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}`, "Content-Type": "application/json" };
  const onNetworkError = () => {
    throw new UnknownOutcome("The console does not answer. Is `ashlar console` still running?");
  };
  const response = await fetch(path, { method: body === undefined ? "GET" : "POST", headers, body }).catch(onNetworkError);
  const text = await response.text().catch(onNetworkError);
  if (!response.ok) throw response.status === 504 ? new UnknownOutcome(text) : new Error(text);
  return text;
}

/**
 * Changes only what differs, so that the focus and a selection stay.
 * @param {Node} shown
 * @param {Node} wanted
 */
function update(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild?.remove();
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.appendChild(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) update(old, child);
    else old.replaceWith(child);
  });
}

/** @returns {Promise<void>} */
async function refresh() {
  clearTimeout(timer);
  const request = ++pageRequest;
  const wanted = currentCluster();
  const path = wanted ? `/view/cluster/${wanted}` : `/view/fleet?all=${showsAll}&find=${encodeURIComponent(find.value)}`;
  const answer = await send(path).catch((/** @type {Error} */ error) => error);
  if (request !== pageRequest) return;
  const focused = wanted === shownCluster ? document.activeElement?.id : shownCluster;
  if (wanted !== shownCluster) main.replaceChildren();
  errorBanner.hidden = typeof answer === "string";
  if (typeof answer === "string") {
    const page = document.createElement("template");
    page.innerHTML = answer;
    update(main, page.content);
  } else {
    errorBanner.textContent = answer.message;
  }
  if (focused && document.activeElement === document.body) document.getElementById(focused)?.focus();
  shownCluster = wanted;
  document.title = wanted ? `${wanted} · Ashlar` : "Ashlar";
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MILLISECONDS);
}

/**
 * @param {string} title
 * @param {string} text
 */
function showMessage(title, text) {
  dialog.innerHTML = '<h2 id="dialog-title"></h2><p></p><footer><button data-close>Close</button></footer>';
  dialog.children[0].textContent = title;
  dialog.children[1].textContent = text;
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("button")?.focus();
}

/**
 * Shows the response in the dialog, or closes the dialog if the response is empty.
 * @param {string} loadingTitle
 * @param {Promise<string>} pending
 * @param {boolean} [isChange]
 * @returns {Promise<void>}
 */
async function showResponse(loadingTitle, pending, isChange) {
  const request = ++dialogRequest;
  showMessage(loadingTitle, "");
  const answer = await pending.catch((/** @type {Error} */ error) => error);
  if (request !== dialogRequest || !dialog.open) return;
  if (isChange && answer instanceof UnknownOutcome) {
    return showMessage("The result is unknown", `It may have been asked for, so look under Operations first. ${answer.message}`);
  }
  if (typeof answer !== "string") return showMessage("That cannot be done", answer.message);
  if (!answer) dialog.close();
  dialog.innerHTML = answer;
  /** @type {HTMLElement | null} */ (dialog.querySelector("[autofocus]"))?.focus();
  dialog.querySelector(".log")?.scrollTo(0, 1e9);
  await refresh();
}

/** @param {number} step */
function move(step) {
  const stops = /** @type {HTMLElement[]} */ ([...main.querySelectorAll(currentCluster() ? "a, button" : "a.row, #more")]);
  const index = stops.indexOf(/** @type {HTMLElement} */ (document.activeElement));
  stops[index < 0 ? 0 : index + step]?.focus();
}

function onNavigate() {
  const token = /^#token=(\w+)$/.exec(location.hash)?.[1];
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", "#/");
  }
  dialog.close();
  refresh();
}

function search() {
  showsAll = false;
  if (currentCluster()) location.hash = "#/";
  else refresh();
}

document.addEventListener("click", ({ target }) => {
  const data = /** @type {Element} */ (target).closest("button")?.dataset ?? {};
  if (data.request) showResponse("Working out the plan…", send(`/plan/${currentCluster()}`, data.request));
  if (data.run) showResponse("Asking for it…", send(`/run/${data.run}`, ""), true);
  if (data.log) showResponse("Reading the log…", send(`/view/log/${currentCluster().split("/")[0]}/${data.log}`));
  if ("close" in data) dialog.close();
  if (data.find) {
    find.value = find.value === data.find ? "" : data.find;
    search();
  }
  if ("all" in data) {
    showsAll = true;
    refresh();
  }
});

document.addEventListener("keydown", (event) => {
  if (dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const down = () => move(1);
  const up = () => move(-1);
  /** @type {Record<string, () => void>} */
  const keys =
    event.target === find
      ? { ArrowDown: down, Enter: () => /** @type {HTMLElement | null} */ (main.querySelector("a.row"))?.click() }
      : { j: down, k: up, "/": () => (find.focus(), find.select()), Escape: () => (location.hash = "#/") };
  if (!keys[event.key]) return;
  event.preventDefault();
  if (event.key === "Enter") find.blur();
  keys[event.key]();
});

find.addEventListener("input", search);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", onNavigate);
onNavigate();
