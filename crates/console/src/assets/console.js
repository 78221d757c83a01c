// @ts-check
// Puts the server's pages in place and keeps them fresh. The server has escaped all text in them.

const REFRESH_MILLISECONDS = 1500;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
const find = /** @type {HTMLInputElement} */ (document.getElementById("find"));
const fault = /** @type {HTMLElement} */ (document.getElementById("fault"));

/** The answer to an older request is dropped. */
let pageRequest = 0;
let dialogRequest = 0;
let timer = 0;
let showsAll = false;
/** @type {string | undefined} */
let shownPlace;

/** The request may have been carried out or not. */
class Unanswered extends Error {}

/** @returns {string} `NAMESPACE/NAME`, or nothing for the fleet. */
function place() {
  return /^#\/([\w-]+\/\w[\w.-]*)$/.exec(location.hash)?.[1] ?? "";
}

/**
 * @param {string} path
 * @param {string} [body] Makes it a POST.
 * @returns {Promise<string>}
 */
async function ask(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}`, "Content-Type": "application/json" };
  const silence = () => {
    throw new Unanswered("The console does not answer. Is `ashlar console` still running?");
  };
  const response = await fetch(path, { method: body === undefined ? "GET" : "POST", headers, body }).catch(silence);
  const text = await response.text().catch(silence);
  if (!response.ok) throw response.status === 504 ? new Unanswered(text) : new Error(text);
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
  const [request, wanted] = [++pageRequest, place()];
  const path = wanted ? `/view/cluster/${wanted}` : `/view/fleet?all=${showsAll}&find=${encodeURIComponent(find.value)}`;
  const answer = await ask(path).catch((/** @type {Error} */ error) => error);
  if (request !== pageRequest) return;
  const focused = wanted === shownPlace ? document.activeElement?.id : shownPlace;
  if (wanted !== shownPlace) main.replaceChildren();
  fault.hidden = typeof answer === "string";
  if (typeof answer === "string") {
    const page = document.createElement("template");
    page.innerHTML = answer;
    update(main, page.content);
  } else {
    fault.textContent = answer.message;
  }
  if (focused && document.activeElement === document.body) document.getElementById(focused)?.focus();
  shownPlace = wanted;
  document.title = wanted ? `${wanted} · Ashlar` : "Ashlar";
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MILLISECONDS);
}

/**
 * @param {string} title
 * @param {string} text
 */
function tell(title, text) {
  dialog.innerHTML = '<h2 id="dialog-title"></h2><p></p><footer><button data-close>Close</button></footer>';
  dialog.children[0].textContent = title;
  dialog.children[1].textContent = text;
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("button")?.focus();
}

/**
 * Shows the answer in the dialog, or closes that if there is none.
 * @param {string} meanwhile
 * @param {Promise<string>} pending
 * @param {boolean} [isChange]
 * @returns {Promise<void>}
 */
async function present(meanwhile, pending, isChange) {
  const request = ++dialogRequest;
  tell(meanwhile, "");
  const answer = await pending.catch((/** @type {Error} */ error) => error);
  if (request !== dialogRequest || !dialog.open) return;
  if (isChange && answer instanceof Unanswered) {
    return tell("The result is unknown", `It may have been asked for, so look under Operations first. ${answer.message}`);
  }
  if (typeof answer !== "string") return tell("That cannot be done", answer.message);
  if (!answer) dialog.close();
  dialog.innerHTML = answer;
  /** @type {HTMLElement | null} */ (dialog.querySelector("[autofocus]"))?.focus();
  dialog.querySelector(".log")?.scrollTo(0, 1e9);
  await refresh();
}

/** @param {number} step */
function move(step) {
  const stops = /** @type {HTMLElement[]} */ ([...main.querySelectorAll(place() ? "a, button" : "a.row, #more")]);
  const index = stops.indexOf(/** @type {HTMLElement} */ (document.activeElement));
  stops[index < 0 ? 0 : index + step]?.focus();
}

function arrive() {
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
  if (place()) location.hash = "#/";
  else refresh();
}

document.addEventListener("click", ({ target }) => {
  const data = /** @type {Element} */ (target).closest("button")?.dataset ?? {};
  if (data.wish) present("Working out the plan…", ask(`/plan/${place()}`, data.wish));
  if (data.run) present("Asking for it…", ask(`/run/${data.run}`, ""), true);
  if (data.log) present("Reading the log…", ask(`/view/log/${place().split("/")[0]}/${data.log}`));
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
addEventListener("hashchange", arrive);
arrive();
