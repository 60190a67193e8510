// Keeps the page current, and sends its forms in place. Without it, all still works by reloading.

/** A slow page rests this many times as long as it took. */
const REST_FACTOR = 10;
const TYPING_MS = 200;

let tag = "";
let turn = 0;
let timer = 0;
let refreshedAt = performance.now();
/** Goes with every form, so that the same form sent twice acts once. It changes after each form that has acted. */
let nonce = newNonce();

/**
 * The part of the session's token that is not in its cookie, which other ports of this host get too. Only this origin can
 * read its own storage.
 */
function sessionKey() {
  return localStorage.getItem("key") ?? "";
}

/** This page's address with the session's key. */
function ownAddress() {
  const address = new URL(location.href);
  address.searchParams.set("key", sessionKey());
  return address;
}

/** Moves the key from the address bar to the storage, or loads a page that came without its key again. */
function keepKey() {
  const address = new URL(location.href);
  const key = address.searchParams.get("key");
  if (!key) {
    if (document.querySelector("[data-resume]") && sessionKey()) location.replace(ownAddress());
    return;
  }
  if (!document.getElementById("main")) return;
  localStorage.setItem("key", key);
  address.searchParams.delete("key");
  // A reload of the answer to a form must still be that same form.
  if (!address.pathname.startsWith("/do/")) history.replaceState(null, "", address);
}

function newNonce() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** @param {string} id @param {string} text */
function say(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** @param {Response} response */
async function parse(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/** @param {Document} page */
function problemIn(page) {
  return page.getElementById("problem")?.textContent ?? "";
}

/**
 * Changes as little as it can, so that the focus, a selection and what was typed all stay.
 * @param {ChildNode} old @param {ChildNode} fresh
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
  const had = Array.from(old.childNodes);
  const wanted = Array.from(fresh.childNodes);
  wanted.forEach((node, index) => {
    const counterpart = had[index];
    if (counterpart) patch(counterpart, node);
    else old.append(node);
  });
  for (const node of had.slice(wanted.length)) node.remove();
}

/** The dropdowns of forms that change something, each with a key that outlasts a refresh. */
function dropdowns() {
  const all = Array.from(document.querySelectorAll("select")).filter((select) => select.form?.method === "post");
  return all.map((select) => ({ select, key: `${select.form?.action} ${select.name}` }));
}

/** A dropdown keeps its choice. If that has gone it shows nothing, and never another entry. @param {() => void} change */
function keepingChoices(change) {
  const choices = new Map(dropdowns().map(({ select, key }) => [key, select.selectedOptions[0]?.value]));
  change();
  for (const { select, key } of dropdowns().filter(({ key }) => choices.has(key))) {
    const index = Array.from(select.options).findIndex((option) => option.value === choices.get(key));
    if (select.selectedIndex !== index) select.selectedIndex = index;
  }
}

/** @param {Document} page */
function show(page) {
  const [old, fresh] = [document, page].map((it) => it.getElementById("main"));
  const log = document.querySelector("[data-follow]");
  const isAtEnd = !log || log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  if (old && fresh) keepingChoices(() => patch(old, fresh));
  if (isAtEnd) followLog();
  refreshedAt = performance.now();
}

function followLog() {
  const log = document.querySelector("[data-follow]");
  log?.scrollTo(0, log.scrollHeight);
}

/** Any answer that is still on its way is out of date from now on. @param {number} delay */
function schedule(delay) {
  clearTimeout(timer);
  turn += 1;
  timer = setTimeout(refresh, delay);
}

async function refresh() {
  const interval = Number(document.getElementById("main")?.dataset.refresh);
  if (!interval || document.hidden) return;
  const own = turn;
  const start = performance.now();
  try {
    const response = await fetch(ownAddress(), { headers: { "gpucloud-refresh": "1", "if-none-match": tag } });
    if (response.status === 401) return location.reload();
    const page = response.status === 304 ? null : await parse(response);
    if (own !== turn) return;
    say("stale", page && !response.ok ? `This page is out of date. ${problemIn(page)}` : "");
    if (page && response.ok) {
      tag = response.headers.get("etag") ?? "";
      show(page);
    }
  } catch {
    say("stale", "This page is out of date. The controller does not answer.");
  }
  if (own === turn) schedule(Math.max(interval, (performance.now() - start) * REST_FACTOR));
}

/** @param {HTMLFormElement} form */
function fieldsOf(form) {
  return new URLSearchParams(Array.from(new FormData(form), ([name, value]) => [name, String(value)]));
}

/** @param {HTMLFormElement} form */
async function send(form) {
  const response = await fetch(form.action, {
    method: "POST",
    body: fieldsOf(form),
    headers: { "gpucloud-refresh": "1" },
  });
  if (response.ok && new URL(response.url).pathname !== location.pathname) return location.assign(response.url);
  say("problem", response.ok ? "" : problemIn(await parse(response)));
  if (response.ok) {
    form.reset();
    nonce = newNonce();
  }
  schedule(0);
}

/** @type {WeakSet<HTMLFormElement>} */
const sending = new WeakSet();

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (Array.from(form.querySelectorAll("select")).some((select) => select.selectedIndex < 0)) {
    event.preventDefault();
    return say("problem", "What you had chosen is no longer there. Choose again.");
  }
  form.querySelector("[name=nonce]")?.setAttribute("value", nonce);
  if ("plain" in form.dataset) return;
  event.preventDefault();
  if (sending.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  sending.add(form);
  send(form)
    .catch(() => say("problem", "The controller did not answer, so this may or may not have been done."))
    .finally(() => sending.delete(form));
});

document.addEventListener("input", ({ target }) => {
  const form = target instanceof Element ? target.closest("form[data-preview]") : null;
  if (!(form instanceof HTMLFormElement)) return;
  const query = fieldsOf(form);
  const tenant = new URLSearchParams(location.search).get("tenant");
  query.delete("csrf");
  query.delete("back");
  query.delete("nonce");
  if (tenant) query.set("tenant", tenant);
  history.replaceState(null, "", `?${query}`);
  schedule(TYPING_MS);
});

// By the second click of a double click, the form may have been emptied, or its button may be another.
document.addEventListener("click", (event) => {
  const isSubmit = event.target instanceof HTMLButtonElement && event.target.form?.method === "post";
  if (isSubmit && event.detail > 1) event.preventDefault();
});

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

setInterval(() => {
  for (const clock of Array.from(document.querySelectorAll("[data-left]"))) {
    const passed = Math.floor((performance.now() - refreshedAt) / 1000);
    const left = Math.max(0, Number(clock.getAttribute("data-left")) - passed);
    clock.textContent = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  }
}, 500);

// The Back button brings a page back as it was, and its forms may then be sent anew.
addEventListener("pageshow", () => {
  nonce = newNonce();
});
document.addEventListener("visibilitychange", () => schedule(0));
document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
keepKey();
followLog();
schedule(2000);
