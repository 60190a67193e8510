// Keeps the page current, and submits its forms without a page load. Without this script, everything still works by
// reloading.
//
// The script polls for the same page again and patches the differences in, so the server has only one way to render.
// Polling holds no stream open, and carries on after a controller fails over.

/** After a slow refresh, the script pauses this many times as long as the refresh took. */
const PAUSE_FACTOR = 10;
/** A form's preview is refreshed once typing has paused for this long. */
const TYPING_PAUSE_MS = 200;

/** The ETag of the content that is shown. */
let etag = "";
/** Counts the scheduled refreshes, so that the answer to an older refresh can be ignored. */
let refreshNumber = 0;
let refreshTimer = 0;
let refreshedAt = performance.now();
/** Every form carries this, so that a form that is sent twice acts once. It changes after a form has acted. */
let nonce = newNonce();

/**
 * Returns the part of the session's token that is kept out of the cookie. Other ports of this host receive the cookie
 * too, but only this origin can read its own storage.
 */
function sessionKey() {
  return localStorage.getItem("key") ?? "";
}

/** Returns this page's address, with the session's key. */
function addressWithKey() {
  const address = new URL(location.href);
  address.searchParams.set("key", sessionKey());
  return address;
}

/** Moves the key from the address bar to the storage. A page that was requested without the key is loaded again. */
function storeSessionKey() {
  const address = new URL(location.href);
  const key = address.searchParams.get("key");
  if (!key) {
    if (document.querySelector("[data-resume]") && sessionKey()) location.replace(addressWithKey());
    return;
  }
  if (!document.getElementById("main")) return;
  localStorage.setItem("key", key);
  address.searchParams.delete("key");
  // The answer to a form keeps its address, so that a reload sends exactly the same form and acts only once.
  if (!address.pathname.startsWith("/do/")) history.replaceState(null, "", address);
}

function newNonce() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** @param {string} id @param {string} text */
function setNotice(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** @param {Response} response */
async function parsePage(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/** @param {Document} page */
function readProblem(page) {
  return page.getElementById("problem")?.textContent ?? "";
}

/**
 * Makes `old` equal to `fresh` with as few changes as possible, so that the focus, the selection and typed text stay.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element) || old.tagName !== fresh.tagName || old.id !== fresh.id) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of Array.from(fresh.attributes)) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const oldChildren = Array.from(old.childNodes);
  const freshChildren = Array.from(fresh.childNodes);
  freshChildren.forEach((node, index) => {
    const counterpart = oldChildren[index];
    if (counterpart) patch(counterpart, node);
    else old.append(node);
  });
  for (const node of oldChildren.slice(freshChildren.length)) node.remove();
}

/** Returns the dropdowns of forms that change something, each with a key that stays the same across refreshes. */
function findDropdowns() {
  const all = Array.from(document.querySelectorAll("select")).filter((select) => select.form?.method === "post");
  return all.map((select) => ({ select, key: `${select.form?.action} ${select.name}` }));
}

/**
 * Runs `change`, and restores each dropdown's choice afterwards. If the chosen option is gone, the dropdown shows
 * nothing, so that the form never acts on another entry.
 * @param {() => void} change
 */
function preserveChoices(change) {
  const choices = new Map(findDropdowns().map(({ select, key }) => [key, select.selectedOptions[0]?.value]));
  change();
  for (const { select, key } of findDropdowns().filter(({ key }) => choices.has(key))) {
    const index = Array.from(select.options).findIndex((option) => option.value === choices.get(key));
    if (select.selectedIndex !== index) select.selectedIndex = index;
  }
}

/** @param {Document} page */
function showPage(page) {
  const old = document.getElementById("main");
  const fresh = page.getElementById("main");
  const log = document.querySelector("[data-follow]");
  const isAtEnd = !log || log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  if (old && fresh) preserveChoices(() => patch(old, fresh));
  if (isAtEnd) scrollLogToEnd();
  refreshedAt = performance.now();
}

function scrollLogToEnd() {
  const log = document.querySelector("[data-follow]");
  log?.scrollTo(0, log.scrollHeight);
}

/**
 * Schedules the next refresh. The answer to any refresh that is under way will be ignored.
 * @param {number} delay
 */
function scheduleRefresh(delay) {
  clearTimeout(refreshTimer);
  refreshNumber += 1;
  refreshTimer = setTimeout(refresh, delay);
}

async function refresh() {
  const interval = Number(document.getElementById("main")?.dataset.refresh);
  if (!interval || document.hidden) return;
  const thisRefresh = refreshNumber;
  const start = performance.now();
  try {
    const response = await fetch(addressWithKey(), { headers: { "gpucloud-refresh": "1", "if-none-match": etag } });
    if (response.status === 401) return location.reload();
    const page = response.status === 304 ? null : await parsePage(response);
    if (thisRefresh !== refreshNumber) return;
    setNotice("stale", page && !response.ok ? `This page is out of date. ${readProblem(page)}` : "");
    if (page && response.ok) {
      etag = response.headers.get("etag") ?? "";
      showPage(page);
    }
  } catch {
    setNotice("stale", "This page is out of date. The controller does not answer.");
  }
  if (thisRefresh === refreshNumber) scheduleRefresh(Math.max(interval, (performance.now() - start) * PAUSE_FACTOR));
}

/** @param {HTMLFormElement} form */
function readFields(form) {
  return new URLSearchParams(Array.from(new FormData(form), ([name, value]) => [name, String(value)]));
}

/** @param {HTMLFormElement} form */
async function submitForm(form) {
  const response = await fetch(form.action, {
    method: "POST",
    body: readFields(form),
    headers: { "gpucloud-refresh": "1" },
  });
  if (response.ok && new URL(response.url).pathname !== location.pathname) return location.assign(response.url);
  setNotice("problem", response.ok ? "" : readProblem(await parsePage(response)));
  if (response.ok) {
    form.reset();
    nonce = newNonce();
  }
  scheduleRefresh(0);
}

/** @type {WeakSet<HTMLFormElement>} */
const sending = new WeakSet();

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (Array.from(form.querySelectorAll("select")).some((select) => select.selectedIndex < 0)) {
    event.preventDefault();
    return setNotice("problem", "The option that you chose is no longer there. Choose again.");
  }
  form.querySelector("[name=nonce]")?.setAttribute("value", nonce);
  if ("plain" in form.dataset) return;
  event.preventDefault();
  if (sending.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  sending.add(form);
  submitForm(form)
    .catch(() => setNotice("problem", "The controller did not answer, so this may or may not have been done."))
    .finally(() => sending.delete(form));
});

// A form with a preview puts its fields into the address, and the next refresh renders the preview for them.
document.addEventListener("input", ({ target }) => {
  const form = target instanceof Element ? target.closest("form[data-preview]") : null;
  if (!(form instanceof HTMLFormElement)) return;
  const query = readFields(form);
  const tenant = new URLSearchParams(location.search).get("tenant");
  query.delete("csrf");
  query.delete("back");
  query.delete("nonce");
  if (tenant) query.set("tenant", tenant);
  history.replaceState(null, "", `?${query}`);
  scheduleRefresh(TYPING_PAUSE_MS);
});

// The second click of a double click is ignored, because by then the form may be empty, or the button may be another.
document.addEventListener("click", (event) => {
  const isSubmit = event.target instanceof HTMLButtonElement && event.target.form?.method === "post";
  if (isSubmit && event.detail > 1) event.preventDefault();
});

// A copy button copies the command before it. Where the clipboard is not allowed, the command is only selected.
document.addEventListener("click", async ({ target }) => {
  if (!(target instanceof HTMLElement && "copy" in target.dataset && target.previousSibling)) return;
  getSelection()?.selectAllChildren(target.previousSibling);
  try {
    await navigator.clipboard.writeText(target.previousSibling.textContent ?? "");
    target.textContent = "Copied";
  } catch {
    target.textContent = "Selected";
  }
  setTimeout(() => target.replaceChildren("Copy"), 2000);
});

// Countdowns keep running between refreshes.
setInterval(() => {
  for (const clock of Array.from(document.querySelectorAll("[data-left]"))) {
    const passed = Math.floor((performance.now() - refreshedAt) / 1000);
    const left = Math.max(0, Number(clock.getAttribute("data-left")) - passed);
    clock.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  }
}, 500);

// The Back button restores a page as it was. Its forms get a new nonce, so that they can act again.
addEventListener("pageshow", () => {
  nonce = newNonce();
});
document.addEventListener("visibilitychange", () => scheduleRefresh(0));
document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
storeSessionKey();
scrollLogToEnd();
scheduleRefresh(2000);
