// The conversation: sending, stopping and replaying. One request is open at a time.
import { announce, byId, element, recall, remember, showText } from "./dom.js";
import { Tray, thumbnail } from "./pictures.js";
import { gather, newReply, plainRequest } from "./reply.js";
import { ReplyView } from "./reply_view.js";

const scroller = byId("scroller");
const message = byId("message");

function userMessage({ text, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
}

export class Chat {
  #tray = new Tray();
  #turns = []; // each { text, images, system, reply, replay }
  #views = new Map();
  #open = null; // aborts the open request
  #readSettings;
  #onFailure;

  // `readSettings` gives { system, ...fields of a request }, or null if one is not valid.
  constructor(readSettings, onFailure) {
    this.#readSettings = readSettings;
    this.#onFailure = onFailure;
    for (const turn of recall("chat", [])) this.#restore(turn);
    message.value = recall("message", "");
    this.#fitMessage();

    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    message.oninput = () => this.#fitMessage();
    message.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    };
    byId("stop").onclick = () => this.#open?.abort();
    byId("new-chat").onclick = () => this.#clear();
    addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && this.#open?.abort());
    addEventListener("pagehide", () => this.#save());
  }

  #restore(turn) {
    if (turn.reply.tokens.length === 0) return;
    turn.reply.ending ??= "stopped";
    if (!turn.replay?.ending) turn.replay = null;
    this.#add(turn);
  }

  #save() {
    // A tab has room for a few megabytes. Without its images, the text at least survives.
    if (!remember("chat", this.#turns)) remember("chat", this.#turns.map((turn) => ({ ...turn, images: [] })));
    remember("message", message.value);
  }

  #messagesFor(turn) {
    const messages = turn.system ? [{ role: "system", content: turn.system }] : [];
    for (const { reply, ...sent } of this.#turns.slice(0, this.#turns.indexOf(turn))) {
      messages.push(userMessage(sent));
      messages.push({ role: "assistant", content: reply.content.text, reasoning_content: reply.reasoning.text });
    }
    return [...messages, userMessage(turn)];
  }

  #fitMessage() {
    message.style.height = "auto";
    if (message.value) message.style.height = `${message.scrollHeight}px`;
  }

  #add(turn) {
    const view = new ReplyView(() => this.#replay(turn));
    this.#turns.push(turn);
    this.#views.set(turn, view);
    const sent = element("p", { className: "user" }, ...(turn.images ?? []).map(thumbnail), turn.text);
    byId("turns").append(element("section", {}, sent, view.node));
    view.show(turn);
    scroller.scrollTop = scroller.scrollHeight;
  }

  #clear() {
    this.#open?.abort();
    this.#turns = [];
    this.#views.clear();
    this.#tray.set([]);
    byId("turns").replaceChildren();
    showText(byId("refusal"), "");
    this.#save();
    message.focus();
  }

  async #send() {
    const text = message.value;
    const images = this.#tray.urls;
    if (this.#open || (!text.trim() && images.length === 0)) return;
    const settings = this.#readSettings();
    if (!settings) return;
    const { system, ...request } = settings;
    const turn = { text, images, system, reply: newReply(request), replay: null };
    this.#tray.set([]);
    message.value = "";
    this.#fitMessage();
    showText(byId("refusal"), "");
    this.#add(turn);
    await this.#run(turn, turn.reply);
    if (!this.#views.has(turn)) return;
    if (turn.reply.tokens.length === 0) this.#takeBack(turn);
    else announce(`Reply: ${turn.reply.content.text}`);
    this.#save();
  }

  // Nothing came of the message, so it goes back to where it can be changed and sent again.
  #takeBack(turn) {
    this.#views.get(turn).node.parentNode.remove();
    this.#views.delete(turn);
    this.#turns.pop();
    this.#tray.set([...turn.images, ...this.#tray.urls]);
    message.value = message.value ? `${turn.text}\n${message.value}` : turn.text;
    this.#fitMessage();
    showText(byId("refusal"), turn.reply.error);
  }

  async #replay(turn) {
    if (this.#open) return;
    turn.replay = newReply(plainRequest(turn.reply));
    await this.#run(turn, turn.replay);
    this.#views.get(turn)?.announceReplay();
    this.#save();
  }

  async #run(turn, reply) {
    const view = this.#views.get(turn);
    let timer = null;
    let drawMilliseconds = 0;
    const draw = () => {
      const start = performance.now();
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
      view.show(turn);
      if (atEnd) scroller.scrollTop = scroller.scrollHeight;
      drawMilliseconds = performance.now() - start;
      timer = null;
    };
    this.#setOpen(new AbortController());
    draw();
    // A long reply is drawn less often, so that the stream is still read and the page still answers.
    const onChange = () => (timer ??= setTimeout(draw, Math.max(30, 4 * drawMilliseconds)));
    const failure = await gather(reply, this.#messagesFor(turn), this.#open.signal, onChange);
    clearTimeout(timer);
    this.#setOpen(null);
    draw();
    if (failure) this.#onFailure(failure);
  }

  #setOpen(controller) {
    const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
    this.#open = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
    for (const view of this.#views.values()) view.setBusy(Boolean(controller));
    if (hadFocus) message.focus();
  }
}
