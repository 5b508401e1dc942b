// What the console does beyond links and forms: dialogs, live regions, the line editor, uploads and copying.
"use strict";

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const on = (name, handler) => document.addEventListener(name, handler);
const UNREACHABLE = "The appliance does not answer.";

function toast(text) {
  one("#toast div").textContent = text && text[0].toUpperCase() + text.slice(1);
  one("#toast").hidden = !text;
}

const causeOf = (reply) =>
  reply.getResponseHeader("Content-Type")?.startsWith("text/plain")
    ? reply.responseText
    : `The request failed (${reply.status}). Reload the page and try again.`;

on("htmx:responseError", (event) => toast(causeOf(event.detail.xhr)));
on("htmx:sendError", () => toast(`${UNREACHABLE} What you see may be out of date.`));
on("htmx:afterRequest", (event) => event.detail.successful && toast(""));

// Dialogs, the menu and copying

on("htmx:afterSwap", ({ target }) => {
  if (target.id === "dialog" && !target.open) {
    target.showModal();
    (one("input:not([type=hidden]), select", target) ?? one("[data-close]", target)).focus();
  }
});

on("click", async (event) => {
  const control = event.target.closest("[data-close], [data-copy], .menu-button, #toast");
  if (control?.matches("dialog [data-close]")) {
    event.preventDefault();
    one("#dialog").close();
  } else if (control?.matches(".menu-button")) {
    control.ariaExpanded = control.ariaExpanded !== "true";
  } else if (control?.id === "toast") {
    toast("");
  } else if (control?.matches("[data-copy]")) {
    const source = document.getElementById(control.dataset.copy);
    getSelection().selectAllChildren(source);
    control.textContent = await navigator.clipboard.writeText(source.textContent).then(() => "Copied", () => "Selected");
    setTimeout(() => (control.textContent = "Copy"), 2000);
  }
});

// Live regions: a page fetches itself again, and parts are swapped in without disturbing whoever is reading them.

const FOCUSABLE = "a, button, [tabindex]";
const lastSent = new Map();
let restores = [];

on("htmx:beforeRequest", (event) => {
  const selecting = !getSelection().isCollapsed && getSelection().anchorNode?.parentElement?.closest(".region");
  if (event.target.id === "refresh" && (document.hidden || selecting || one("#dialog").open)) event.preventDefault();
});

on("htmx:oobBeforeSwap", ({ detail }) => {
  const { target, fragment } = detail;
  const fresh = fragment.firstElementChild.cloneNode(true);
  all("[name=csrfmiddlewaretoken]", fresh).forEach((token) => token.remove()); // It differs each time.
  if (lastSent.get(target.id) === fresh.outerHTML) {
    detail.shouldSwap = false;
    return;
  }
  lastSent.set(target.id, fresh.outerHTML);
  const focused = all(FOCUSABLE, target).indexOf(document.activeElement);
  const href = document.activeElement.getAttribute("href");
  const places = all("pre[id], .scroll[id]", target).map((box) => [box.id, box.scrollLeft, isAtEnd(box) ? null : box.scrollTop]);
  restores.push(() => {
    const region = document.getElementById(target.id);
    all("[data-tail]", region).forEach(toEnd);
    for (const [id, left, top] of places) if (top !== null) document.getElementById(id)?.scrollTo(left, top);
    const controls = all(FOCUSABLE, region);
    const same = controls.find((control) => href && control.getAttribute("href") === href) ?? controls[focused];
    if (focused >= 0) same?.focus({ preventScroll: true });
  });
});

on("htmx:oobAfterSwap", () => {
  restores.forEach((restore) => restore());
  restores = [];
});

const isAtEnd = (box) => box.matches("[data-tail]") && box.scrollHeight - box.scrollTop - box.clientHeight < 8;
const toEnd = (box) => (box.scrollTop = box.scrollHeight);

// The line editor

function addLineNumbers(area) {
  const errors = new Map(all("[data-line]", area.parentElement).map(({ dataset }) => [+dataset.line, dataset.cause]));
  const [editor, layers, lines] = ["editor", "", "lines code"].map((className) =>
    Object.assign(document.createElement("div"), { className }),
  );
  lines.ariaHidden = true;
  area.before(editor);
  editor.append(layers);
  layers.append(lines, area);

  // An error stays with its line as others come and go, and leaves when the line is changed.
  const typed = area.value.split("\n");
  const wrong = new Map([...errors].map(([number, cause]) => [typed[number - 1], cause]));
  const draw = () => {
    const texts = area.value.split("\n");
    while (lines.children.length > texts.length) lines.lastChild.remove();
    const rows = [...lines.children];
    texts.forEach((text, index) => {
      const row = rows[index] ?? lines.appendChild(document.createElement("div"));
      if (row.firstChild && row.textContent === text) return;
      row.replaceChildren(Object.assign(document.createElement("span"), { textContent: text }));
      if (wrong.has(text)) row.dataset.error = wrong.get(text);
      else delete row.dataset.error;
    });
  };
  area.addEventListener("input", draw);
  draw();
  const first = one("[data-error]", lines);
  if (first) editor.scrollTop = first.getBoundingClientRect().top - editor.getBoundingClientRect().top - 60;
}

// Forms

function send(form, query, file) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `${form.getAttribute("action")}?${new URLSearchParams(query)}`);
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.setRequestHeader("X-CSRFToken", form.elements.csrfmiddlewaretoken.value);
    request.setRequestHeader("X-Requested-With", "XMLHttpRequest");
    request.upload.onprogress = ({ loaded, total }) => (one("progress", form).value = file && total ? loaded / total : 0);
    request.onload = () => (request.status === 204 ? resolve() : reject(request.status < 400 ? "Sign in again." : causeOf(request)));
    request.onerror = () => reject("The upload broke off. Is there room for it?");
    request.send(file);
  });
}

async function upload(form) {
  const { csrfmiddlewaretoken, file, ...fields } = Object.fromEntries(new FormData(form));
  const query = { ...fields, file: file.name };
  one("progress", form).hidden = false;
  one(".errors", form).hidden = true;
  try {
    await send(form, { ...query, check: 1 });
    await send(form, query, file);
    location.reload();
  } catch (cause) {
    Object.assign(one(".errors", form), { textContent: cause, hidden: false });
    one("progress", form).hidden = true;
    form.ariaBusy = false;
  }
}

on("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method !== "post") return;
  if (form.ariaBusy === "true") return event.preventDefault(); // A double click does not do it twice.
  form.ariaBusy = true;
  if (form.matches("[data-upload]")) {
    event.preventDefault();
    upload(form);
  }
});

on("formdata", ({ target, formData }) => {
  if (target.method === "get") for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

on("change", ({ target }) => {
  if (target.dataset.most) {
    const size = [...target.files].reduce((sum, file) => sum + file.size, 0);
    target.setCustomValidity(size > target.dataset.most ? `The limit is ${target.dataset.most / 2 ** 20} MiB.` : "");
    target.reportValidity();
  }
});

addEventListener("pageshow", () => all("form").forEach((form) => (form.ariaBusy = false)));

on("DOMContentLoaded", () => {
  all("textarea[data-editor]").forEach(addLineNumbers);
  all("[data-tail]").forEach(toEnd);
  (one("[data-focus]") ?? one("main [aria-invalid=true]"))?.focus();
});
