// Follows the server's two feeds while the page is in view, and asks for a token if it must.

import { byId, visible } from "./dom.js";
import { List } from "./list.js";
import { drawOverview } from "./overview.js";

const TOKEN = "mesh-token";
const RETRY_MS = 1500;
// The server answers a wait within 25 s, so a longer silence is a dead connection.
const SILENCE_MS = 45000;

const main = document.querySelector("main");

class Feed {
  constructor(path, query, show) {
    Object.assign(this, { path, query, show });
  }

  stop() {
    this.following?.abort();
  }

  async restart() {
    this.stop();
    const { signal } = (this.following = new AbortController());
    let since = {};
    while (!signal.aborted) {
      try {
        const token = sessionStorage.getItem(TOKEN);
        const response = await fetch(
          `${this.path}?${new URLSearchParams({ ...this.query(), ...since })}`,
          {
            headers: token ? { Authorization: `Bearer ${token}` } : {},
            signal: AbortSignal.any([signal, AbortSignal.timeout(SILENCE_MS)]),
          },
        );
        if (response.status === 204) continue;
        const body = await response.json();
        if (signal.aborted) return;
        if (response.status === 401 || response.status === 403) return askForToken(body.error);
        if (!response.ok) throw new Error(body.error);
        since = { since: body.revision };
        this.show(body);
      } catch (error) {
        if (signal.aborted) return;
        since = {};
        showLink("bad", "Reconnecting", error.message);
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
  }
}

const list = new List(() => listFeed.restart());
const listFeed = new Feed("console/list", () => list.query(), show((data) => list.show(data)));
const overviewFeed = new Feed(
  "console/overview",
  () => ({}),
  show((data) => drawOverview(data, (pod) => list.showPod(pod))),
);
const feeds = [overviewFeed, listFeed];

function show(drawPart) {
  return (data) => {
    drawPart(data);
    [main.hidden, byId("totals").hidden, byId("sign-in").hidden] = [false, false, true];
    // Revision 0 is a server that is reading the store again.
    showLink(...(data.revision ? ["good", "Live"] : ["busy", "Catching up"]));
  };
}

function showLink(tone, text, detail = "") {
  const link = byId("link");
  if (link.textContent !== text) link.textContent = text;
  Object.assign(link, { className: `state ${tone}`, title: detail });
  main.classList.toggle("stale", tone === "bad");
}

function askForToken(refusal) {
  feeds.forEach((feed) => feed.stop());
  [main.hidden, byId("totals").hidden, byId("sign-in").hidden] = [true, true, false];
  byId("refusal").textContent = sessionStorage.getItem(TOKEN) ? visible(`Refused: ${refusal}`) : "";
  sessionStorage.removeItem(TOKEN);
  showLink("idle", "Locked");
  byId("token").focus();
}

function follow() {
  feeds.forEach((feed) => (document.hidden ? feed.stop() : feed.restart()));
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, byId("token").value.trim());
  byId("token").value = "";
  follow();
});
document.addEventListener("visibilitychange", follow);
follow();
