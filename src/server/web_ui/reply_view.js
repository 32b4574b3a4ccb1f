// Shows one reply: its reasoning, its answer, the facts about it, and its replay.
import { announce, count, element, rateText, showText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { firstDifference, isCutOff } from "./reply.js";

const SHA_DIGITS = 12;
const ENDINGS = { length: "Cut at the token limit.", stopped: "Stopped." };

function fact(name, label, value, title) {
  return element("li", { className: name, title }, label, element("b", {}, value));
}

function facts(reply) {
  const items = [fact("seed", "seed ", reply.request.seed, "The same seed and settings give the same reply")];
  if (reply.rate) items.push(fact("rate", "", rateText(reply.rate), "From the first token to the last"));
  items.push(fact("tokens", "", count(reply.tokens.length, "token"), "Reasoning and the end token included"));
  if (reply.drafted) {
    const kept = fact("drafts", "", `${reply.accepted} of ${reply.drafted}`, "Drafts accepted, of those verified");
    kept.append(" drafts kept");
    items.push(kept);
  }
  if (reply.sha) {
    const title = `SHA-256 of the token ids: ${reply.sha}\nModel and arithmetic: ${reply.server}`;
    items.push(fact("fingerprint", "fingerprint ", reply.sha.slice(0, SHA_DIGITS), title));
  }
  return items;
}

// The class and the words for how a replay compares with its reply.
function verdict(reply, replay) {
  const tokens = count(reply.tokens.length, "token");
  if (!replay.ending) return ["", `Replaying without drafts: ${replay.tokens.length} of ${tokens}`];
  if (isCutOff(replay)) return [replay.error ? "different" : "", replay.error ?? "The replay was stopped."];
  const place = firstDifference(reply, replay);
  if (place >= 0) {
    const cause = reply.server === replay.server ? "" : ` The server was ${reply.server}, and is ${replay.server}.`;
    return ["different", `Different from token ${place + 1} on.${cause}`];
  }
  const rate = replay.rate ? `, at ${rateText(replay.rate)}` : "";
  return ["same", `Identical without drafts: ${tokens}, fingerprint ${replay.sha.slice(0, SHA_DIGITS)}${rate}`];
}

class TextView {
  #reasoning = new MarkdownView();
  #content = new MarkdownView();
  #summary = element("summary");
  #fold = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  node = element("div", {}, this.#fold, this.#content.node);

  constructor() {
    this.#content.node.classList.add("answer");
  }

  show(reply) {
    this.#fold.hidden = !reply.reasoning.text;
    showText(this.#summary, reply.ending || reply.content.text ? "Reasoning" : "Reasoning…");
    this.#reasoning.show(reply.reasoning);
    this.#content.show(reply.content);
  }
}

export class ReplyView {
  #text = new TextView();
  #ending = element("p", { className: "ending" });
  #error = element("p", { className: "error", role: "alert" });
  #facts = element("ul", { className: "facts" });
  #button = element("button", { type: "button" }, "Replay without drafts");
  #verdict = element("summary");
  #replayText = new TextView();
  #replay = element("details", {}, this.#verdict, this.#replayText.node);
  #footer = element("footer", {}, this.#facts, this.#button);
  node = element("article", { className: "reply", ariaLabel: "Reply" });

  constructor(onReplay) {
    this.node.append(this.#text.node, this.#ending, this.#error, this.#footer, this.#replay);
    this.#button.onclick = onReplay;
  }

  // The button keeps its place in the tab order, and the focus, while it cannot be used.
  setBusy(busy) {
    this.#button.ariaDisabled = String(busy);
  }

  show({ reply, replay }) {
    this.node.ariaBusy = String(!reply.ending);
    this.#text.show(reply);
    const waiting = !reply.ending && reply.tokens.length === 0;
    showText(this.#ending, waiting ? "Reading the prompt…" : ENDINGS[reply.ending]);
    showText(this.#error, reply.error);
    this.#facts.replaceChildren(...facts(reply));
    this.#button.hidden = !reply.ending;
    this.#replay.hidden = !replay;
    if (!replay) return;
    const [kind, words] = verdict(reply, replay);
    this.#replay.className = `replay ${kind}`;
    this.#replayText.show(replay);
    showText(this.#verdict, words);
  }

  announceReplay() {
    announce(this.#verdict.textContent);
  }
}
