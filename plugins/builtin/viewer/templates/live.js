"use strict";
const byId = (id) => document.getElementById(id);
const say = (text) => (byId("touch").textContent = text);
const LOST = "Out of touch with the viewer";

// Put the server's new markup in an element's place, and keep what the reader has done there.
function swap(old, fresh) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  const { selectionStart, selectionEnd } = focused || {};
  const kept = [...old.querySelectorAll("details[id], input[id]")];
  const holder = focused && focused.closest("[id]").id;
  old.replaceWith(fresh);
  for (const each of kept) {
    const now = byId(each.id);
    if (now && each.tagName === "DETAILS") now.open = each.open;
    else if (now) now.value = each.value;
  }
  const again = holder && byId(holder);
  if (!again) return;
  (again.querySelector("summary") || again).focus({ preventScroll: true });
  if (selectionStart != null) again.setSelectionRange(selectionStart, selectionEnd);
}

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

// A browser keeps only six connections to a server, so a hidden tab gives its own up.
function follow(cycles) {
  let stream;
  let ended = false;
  function connect() {
    stream?.close();
    if (document.hidden || ended) return;
    const query = new URLSearchParams(location.search);
    query.set("settled", cycles.dataset.settled);
    stream = new EventSource(`${cycles.dataset.stream}?${query}`);
    stream.onerror = () => say(LOST);
    stream.onmessage = ({ data }) => {
      const update = JSON.parse(data);
      for (const [id, html] of Object.entries(update.pieces)) {
        const fresh = parse(html).firstElementChild;
        if (byId(id)) swap(byId(id), fresh);
        else cycles.append(fresh);
      }
      cycles.style.setProperty("--length", update.length);
      cycles.dataset.settled = update.settled;
      ended = update.ended;
      say(ended ? "" : "Live");
      if (ended) stream.close();
    };
  }
  document.addEventListener("visibilitychange", connect);
  connect();
}

// Not while the pointer is on a button: another call's Approve must not slide under it.
async function poll(last) {
  try {
    if (!document.hidden) {
      const fresh = parse(await (await fetch(location.href)).text()).getElementById("listing");
      const html = fresh.innerHTML;
      if (html !== last && !document.querySelector("#listing form:hover")) {
        swap(byId("listing"), fresh);
        last = html;
      }
      say("Live");
    }
  } catch {
    say(LOST);
  }
  setTimeout(poll, 1500, last);
}

byId("expand")?.addEventListener("click", ({ target }) => {
  const open = target.ariaPressed !== "true";
  for (const row of document.querySelectorAll("details.row")) row.open = open;
  target.ariaPressed = String(open);
  target.textContent = open ? "Collapse all" : "Expand all";
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const by = { j: 1, k: -1 }[event.key];
  if (by) {
    const rows = [...document.querySelectorAll(".row > summary, td.wide a")].filter(
      (row) => !row.parentElement.parentElement.closest("details:not([open])"),
    );
    rows[rows.indexOf(document.activeElement) + by]?.focus();
  } else if (event.key === "/" && byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});

if (byId("cycles")?.dataset.stream) follow(byId("cycles"));
if (byId("listing")?.hasAttribute("data-poll")) setTimeout(poll, 1500, byId("listing").innerHTML);
